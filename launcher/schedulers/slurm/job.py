"""Queries, cancels and requeues a submitted Slurm job through Slurm's commands."""

import contextlib
import os
import re
import signal
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

from launcher.problems import Failure, Refusal
from launcher.schedulers.base.submission import BatchJob, QueueState

if TYPE_CHECKING:
    from subprocess import CompletedProcess

BATCH_SCRIPT = "job.sbatch"
_ANSWER_S = 60
_ALIVE = "PENDING,CONFIGURING,RUNNING,SUSPENDED,COMPLETING,REQUEUED"
# Variables with these prefixes set the commands' filters and formats, which could hide our job.
_PREFERENCES = ("SQUEUE_", "SCANCEL_", "SINFO_", "SCONTROL_")
# A job is requeued for lost nodes at most this often without a new checkpoint in between.
_MOST_REQUEUES = 3
# The ids go into one argument of squeue, which the kernel limits to 128 KiB.
_MOST_IDS = 5000


def ask_slurm(*command: str, text: str = "", environment: Mapping[str, str] = os.environ) -> "CompletedProcess[str]":
    import subprocess

    try:
        return subprocess.run(
            command,
            input=text,
            env={name: value for name, value in environment.items() if not name.startswith(_PREFERENCES)},
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=_ANSWER_S,
        )
    except FileNotFoundError:
        raise Refusal(f"{command[0]} is not installed here. Run this on a login node of the Slurm cluster.") from None
    except subprocess.TimeoutExpired:
        raise Failure(f"{command[0]} got no answer from Slurm within {_ANSWER_S} s.") from None


def complaint(answer: "CompletedProcess[str]") -> str:
    return " ".join(answer.stderr.split())


class SlurmJob(BatchJob):
    """Represents a Slurm job. Its note is what `sbatch --parsable` prints: JOB_ID, or JOB_ID;CLUSTER.

    The id of an array's task is ARRAY_TASK.
    """

    name = "slurm"
    title = "Slurm"
    id_variable = "SLURM_JOB_ID"
    # The answer or the error that `look_up_together` got from squeue.
    _answer: str | Failure | Refusal | None = None

    @property
    def job_id(self) -> str:
        return self.noted.partition(";")[0]

    @property
    def group_id(self) -> str:
        return self.job_id.partition("_")[0]

    @property
    def cluster(self) -> str:
        return self.noted.partition(";")[2]

    @property
    def _on_cluster(self) -> list[str]:
        return [f"--clusters={self.cluster}"] if self.cluster else []

    @classmethod
    def id_in(cls, environment: Mapping[str, str]) -> str | None:
        if "SLURM_ARRAY_JOB_ID" in environment and "SLURM_ARRAY_TASK_ID" in environment:
            return f"{environment['SLURM_ARRAY_JOB_ID']}_{environment['SLURM_ARRAY_TASK_ID']}"
        return super().id_in(environment)

    @classmethod
    def look_up_together(cls, submissions: Sequence[Self]) -> None:
        by_cluster: dict[tuple[str, ...], list[Self]] = {}
        for submission in submissions:
            by_cluster.setdefault(tuple(submission._on_cluster), []).append(submission)
        for jobs in by_cluster.values():
            for first in range(0, len(jobs), _MOST_IDS):
                some = jobs[first : first + _MOST_IDS]
                answer: str | Failure | Refusal
                try:
                    answer = some[0]._ask_queue([job.job_id for job in some])
                except (Failure, Refusal) as error:
                    answer = error
                for job in some:
                    job._answer = answer

    def _ask_queue(self, ids: Sequence[str]) -> str:
        filters = [*self._on_cluster, f"--jobs={','.join(ids)}", f"--states={_ALIVE}"]
        answer = ask_slurm("squeue", "--noheader", "--array", *filters, "--format=%T (%r)|%o|%i")
        if answer.returncode and "Invalid job id" not in answer.stderr:
            raise Failure(f"squeue failed: {complaint(answer)}")
        return answer.stdout

    def queue_state(self) -> QueueState | None:
        answer = self._ask_queue([self.job_id]) if self._answer is None else self._answer
        if not isinstance(answer, str):
            raise answer
        # With --clusters, a line with the cluster's name comes first.
        lines = [line for line in answer.splitlines() if line.endswith(f"|{self.job_id}")]
        if not lines:
            return None
        found = re.fullmatch(r"([A-Z_]+ \(.*?\))\|(.*)\|[\d_]+", lines[0])
        if not found or self._is_anothers_script(found[2]):
            return None
        text = found[1].removesuffix(" (None)")
        return QueueState(text, is_waiting=text.startswith(("PENDING", "REQUEUED")))

    def _is_anothers_script(self, command: str | None) -> bool:
        """Return whether the job runs another run's script. Slurm reuses ids, and a copied run has its original's."""
        task = self.job_id.partition("_")[2]
        if command and task:
            command = os.path.join(os.path.dirname(command), task, BATCH_SCRIPT)
        with contextlib.suppress(OSError):
            return bool(command) and not (self.folder.path / BATCH_SCRIPT).samefile(str(command))
        return False

    def cancel(self) -> None:
        answer = ask_slurm("scancel", *self._on_cluster, self.job_id)
        if answer.returncode and self.queue_state():
            raise Failure(f"scancel failed: {complaint(answer)}")

    def requeue_if_due(self, stop_signal: int) -> bool:
        """Requeue the job if it stopped for the time limit or for preemption, and return whether that was done.

        SIGUSR1 warns of the time limit. SIGTERM is preemption or `scancel`, which only Slurm can tell apart.
        """
        shown = ask_slurm("scontrol", "--oneliner", "show", "job", self.job_id).stdout
        is_preempted = re.search(r" PreemptTime=\d", shown) is not None
        if " JobState=RUNNING " not in shown or not (stop_signal == signal.SIGUSR1 or is_preempted):
            return False
        return self._requeue()

    def requeue_for_lost_node(self) -> bool:
        """Requeue the job after a lost node, and return whether that was done.

        Slurm would do that itself, but only minutes later, when the job has long failed.
        """
        status = self.folder.read_status()
        here = f"{self.job_id} at step {self.folder.newest_saved_step()}"
        count = status.get("requeues_for_nodes", {}).get(here, 0)
        if count >= _MOST_REQUEUES:
            return False
        self.folder.update_status(requeues_for_nodes={here: count + 1})
        return self._requeue()

    def _requeue(self) -> bool:
        before = self.folder.read_status()
        # Requeueing ends this very process, so the status has to be written first.
        self.folder.update_status(state="queued", error=None)
        answer = ask_slurm("scontrol", "requeue", self.job_id)
        # A negative code means that the requeue ended scontrol along with us.
        if answer.returncode <= 0:
            return True
        error = f"{before['error']} Requeueing failed: {answer.stderr.strip()}"
        self.folder.update_status(state=before["state"], error=error)
        return False
