"""One engine per backend, each behind the same small interface."""

import gc
from importlib import import_module
from typing import Any

from launcher.job.spec import Job
from launcher.worker.engines.base import Engine
from launcher.worker.ranks import Ranks


def make_engine(job: Job, config: dict[str, Any], ranks: Ranks) -> Engine:
    """Imports only the job's own framework."""
    module = import_module(f"{__name__}.{job.backend}")
    # The first optimizer would import this.
    import_module("torch._dynamo")
    # The imports are done, so collection, which `boot.py` turned off for them, can pass over what they made.
    gc.freeze()
    gc.enable()
    engine: Engine = module.make_engine(job, config, ranks)
    return engine
