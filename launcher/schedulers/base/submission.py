"""Defines a run that has been handed to a queue."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from launcher.store.run.folder import RunFolder


class QueueState(NamedTuple):
    # The state in the queue's own words, such as `PENDING (Priority)`.
    text: str
    is_waiting: bool
    # How long --wait tolerates this state. None means no limit.
    patience_s: float | None = None


class Submission(ABC):
    """Represents a run's job in a queue. The run folder keeps a note by which the job is found again."""

    # The queue's value of --launcher. It also begins the job's keys in `--json`.
    name: ClassVar[str]
    # The queue's name in messages, as in "Slurm job 42".
    title: ClassVar[str]
    # True if the queue starts the job again after an eviction or a lost node, without being asked.
    restarts_by_itself: ClassVar[bool] = False

    def __init__(self, folder: RunFolder, noted: str) -> None:
        self.folder = folder
        # The text of the note, which is usually the job's id.
        self.noted = noted
        # Why the queue has given up on the job, if `queue_state` has found that out.
        self.failure: str | None = None

    @abstractmethod
    def queue_state(self) -> QueueState | None:
        """Ask the queue how the job stands, and return None once it has left the queue.

        Raise a Failure if the queue does not answer, and a Refusal if its command is not installed.
        """

    @abstractmethod
    def cancel(self) -> None:
        """Take the job out of the queue."""

    @abstractmethod
    def surrounds(self, environment: Mapping[str, str]) -> bool:
        """Return whether a process with this environment runs inside the job."""

    @classmethod
    def noted_in(cls, folder: RunFolder) -> Self | None:
        note = folder.submission_note(cls.name)
        # A full disk can leave the note empty.
        if not note.exists() or not (noted := note.read_text()):
            return None
        return cls(folder, noted)

    @property
    def job_id(self) -> str:
        return self.noted

    @property
    def group_id(self) -> str:
        """Return the id that the job has in common with those that were submitted as one with it."""
        return self.job_id

    @property
    def note(self) -> Path:
        return self.folder.submission_note(self.name)

    def __str__(self) -> str:
        return f"{self.title} job {self.job_id}"

    @classmethod  # noqa: B027
    def look_up_together(cls, submissions: Sequence[Self]) -> None:
        """Ask the queue about many jobs at once, before `queue_state` is called for each."""

    def ask_to_stop(self) -> None:
        """Ask the running job to save and end. This is repeated until it has, since a restart clears the request."""
        self.folder.messages.ask_to_stop()

    def run_beside(self, arguments: Sequence[str]) -> int:
        """Run gptlaunch with these arguments where the job runs. Only a `RemoteQueue` needs this."""
        raise NotImplementedError

    def requeue_if_due(self, stop_signal: int) -> bool:
        """Queue the job again after it has saved and stopped at this signal, and return whether that was done."""
        return False

    def requeue_for_lost_node(self) -> bool:
        """Queue the job again after it has lost a node, and return whether that was done."""
        return False


class BatchJob(Submission):
    """Represents a job that a `BatchQueue` has submitted."""

    # The variable in which the queue tells a running job its id.
    id_variable: ClassVar[str]

    def surrounds(self, environment: Mapping[str, str]) -> bool:
        return self.id_in(environment) == self.job_id

    @classmethod
    def id_in(cls, environment: Mapping[str, str]) -> str | None:
        """Return the id of the job that a process with this environment runs in."""
        return environment.get(cls.id_variable)
