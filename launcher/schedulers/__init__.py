"""The ways of reaching a job's nodes. Each value of `--launcher` is a module here that offers a `LAUNCHER`."""

from collections.abc import Mapping
from importlib import import_module

from launcher.job.spec import OPTIONS
from launcher.schedulers.base import Launcher, Submission
from launcher.store.run.folder import RunFolder


def launcher_named(name: str) -> type[Launcher]:
    module = f"{name}.scheduler" if name in ("slurm", "kubernetes") else name
    kind: type[Launcher] = import_module(f"{__name__}.{module}").LAUNCHER
    return kind


def all_launchers() -> list[type[Launcher]]:
    return [launcher_named(name) for name in OPTIONS["launcher"].kind.choices]


def submission_of(folder: RunFolder) -> Submission | None:
    """None if the run was not handed to a queue."""
    for kind in all_launchers():
        if submission := kind.submission_of(folder):
            return submission
    return None


def own_submission(environment: Mapping[str, str]) -> Submission | None:
    """The one that started this very process, if a queue did."""
    for kind in all_launchers():
        if submission := kind.own_submission(environment):
            return submission
    return None
