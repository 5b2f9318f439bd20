"""One engine per backend, each behind the same small interface."""

from importlib import import_module
from typing import Any

from launcher.job.spec import Job
from launcher.worker.engines.base import Engine
from launcher.worker.ranks import Ranks


def make_engine(job: Job, config: dict[str, Any], ranks: Ranks) -> Engine:
    """Imports only the job's own framework."""
    engine: Engine = import_module(f"{__name__}.{job.backend}").make_engine(job, config, ranks)
    return engine
