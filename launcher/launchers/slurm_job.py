"""A submitted Slurm job, and Slurm's commands for it."""

import re
import signal
from collections.abc import Mapping
from typing import TYPE_CHECKING

from launcher.launchers.base import QueueState, Submission
from launcher.problems import Failure, Refusal

if TYPE_CHECKING:
    from subprocess import CompletedProcess

_ANSWER_S = 60
_ALIVE = "PENDING,CONFIGURING,RUNNING,SUSPENDED,COMPLETING,REQUEUED"


def ask_slurm(*command: str, text: str = "", environment: Mapping[str, str] | None = None) -> "CompletedProcess[str]":
    import subprocess

    try:
        return subprocess.run(
            command,
            input=text,
            env=environment,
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


class SlurmJob(Submission):
    name = "slurm"
    title = "Slurm"

    def queue_state(self) -> QueueState | None:
        answer = ask_slurm("squeue", "--noheader", f"--jobs={self.job_id}", f"--states={_ALIVE}", "--format=%T (%r)")
        if answer.returncode and "Invalid job id" not in answer.stderr:
            raise Failure(f"squeue failed: {complaint(answer)}")
        text = answer.stdout.strip().removesuffix(" (None)")
        if not text:
            return None
        return QueueState(text, is_waiting=text.startswith("PENDING"))

    def cancel(self) -> None:
        ask_slurm("scancel", self.job_id)

    def surrounds(self, environment: Mapping[str, str]) -> bool:
        return environment.get("SLURM_JOB_ID") == self.job_id

    def requeue_if_due(self, stop_signal: int) -> bool:
        """SIGUSR1 warns of the time limit. SIGTERM is preemption or `scancel`, which only Slurm can tell apart."""
        shown = ask_slurm("scontrol", "--oneliner", "show", "job", self.job_id).stdout
        is_preempted = re.search(r" PreemptTime=\d", shown) is not None
        if " JobState=RUNNING " not in shown or not (stop_signal == signal.SIGUSR1 or is_preempted):
            return False
        before = self.folder.read_status()
        # Requeueing ends this very process, so the status has to be written first.
        self.folder.update_status(state="queued", error=None)
        answer = ask_slurm("scontrol", "requeue", self.job_id)
        # A negative code is scontrol being ended with us.
        if answer.returncode <= 0:
            return True
        error = f"{before['error']} Requeueing failed: {answer.stderr.strip()}"
        self.folder.update_status(state=before["state"], error=error)
        return False
