"""Defines how a launch tells its user what is happening. The terminal implements it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from launcher.job.spec import Job
from launcher.preflight.check import CheckedJob
from launcher.store.run.folder import RunFolder
from launcher.supervisor.relay import Listener


class Display(Protocol):
    def say(self, text: str, *, bold: bool = False) -> None: ...

    def warn(self, *warnings: str) -> None: ...

    def error(self, text: str) -> None:
        """Show why a run has ended early."""

    def describe_launch(self, checked: CheckedJob) -> None: ...

    def describe_job(self, job: Job) -> None: ...

    def progress(self, job: Job, *, has_bar: bool = True) -> AbstractContextManager[Listener]:
        """Show the steps of the job on one set of nodes."""

    def done(self, checked: CheckedJob) -> None:
        """Sum up a run that has completed."""

    def notify(self, folder: RunFolder, event: str, environment: Mapping[str, str]) -> None:
        """Run the job's --notify command."""

    def follow_log(self, folder: RunFolder, path: Path, offset: int) -> None:
        """Show a submitted job's log from this offset on, until the job has ended."""
