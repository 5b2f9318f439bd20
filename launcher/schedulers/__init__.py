"""Holds the ways to reach a job's nodes.

Each module here is a value of `--launcher`, and sets `SCHEDULER` to its class. A package does so in `scheduler.py`.
"""

from collections.abc import Mapping
from importlib import import_module

from launcher.job.options import OPTIONS
from launcher.schedulers.base.scheduler import Queue, Scheduler
from launcher.schedulers.base.submission import Submission
from launcher.store.run.folder import RunFolder


def scheduler_named(name: str) -> type[Scheduler]:
    module = import_module(f"{__name__}.{name}")
    if hasattr(module, "__path__"):
        module = import_module(f"{module.__name__}.scheduler")
    kind: type[Scheduler] = module.SCHEDULER
    return kind


def all_queues() -> list[type[Queue]]:
    kinds = map(scheduler_named, OPTIONS["launcher"].kind.choices)
    return [kind for kind in kinds if issubclass(kind, Queue)]


def submission_of(folder: RunFolder) -> Submission | None:
    """Return the run's job, if the run was handed to a queue."""
    for kind in all_queues():
        if submission := kind.submission_of(folder):
            return submission
    return None


def own_submission(environment: Mapping[str, str]) -> Submission | None:
    """Return the job that has started this process, if a queue has started it."""
    for kind in all_queues():
        if submission := kind.own_submission(environment):
            return submission
    return None
