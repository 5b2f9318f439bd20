"""Defines a queue whose nodes may have other files than this machine."""

from abc import abstractmethod

from launcher.job.portable import PortableJob
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.schedulers.base.scheduler import Queue
from launcher.schedulers.base.submission import Submission
from launcher.store.run.folder import RunFolder


class RemoteQueue(Queue):
    """Carries the job to the nodes as it was asked for. It is checked again there, inside its image.

    This machine keeps a `Mirror` in place of the run folder, and the queue's `Submission` keeps that up to date.
    """

    @abstractmethod
    def carrying(self, asked: PortableJob, settings: Settings) -> "RemoteQueue":
        """Return a queue that takes this job along. The settings hold what a search has chosen."""

    @abstractmethod
    def is_out_of_reach(self, job: Job, path: str) -> bool:
        """Return whether the ranks are known not to see what this machine has at that path."""

    @abstractmethod
    def expected_submission(self, folder: RunFolder) -> Submission:
        """Return the job that `command_by_hand` will make."""
