"""Slurm's commands: submitting, asking after, cancelling and requeueing a job."""

import os
import re
import signal
import subprocess

from launcher.job.problems import Failure, Refusal
from launcher.store.run_folder import RunFolder

_ANSWER_S = 60
_ALIVE = "PENDING,CONFIGURING,RUNNING,SUSPENDED,COMPLETING,REQUEUED"


def _ask(*command: str, text: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, input=text, capture_output=True, text=True, errors="surrogateescape", timeout=_ANSWER_S
        )
    except FileNotFoundError:
        raise Refusal(f"{command[0]} is not installed here. Run this on a login node of the Slurm cluster.") from None
    except subprocess.TimeoutExpired:
        raise Failure(f"{command[0]} got no answer from Slurm within {_ANSWER_S} s.") from None


def try_out(script: str) -> None:
    """Slurm's own verdict on the partition, account, time and resources, without submitting."""
    answer = _ask("sbatch", "--test-only", text=script)
    if answer.returncode:
        raise Refusal(f"Slurm would reject this job: {' '.join(answer.stderr.split())}. Check it against `sinfo`.")


def submit(folder: RunFolder) -> str:
    answer = _ask("sbatch", "--parsable", str(folder.batch_script))
    if answer.returncode:
        raise Failure(f"Slurm rejected {folder.batch_script}: {' '.join(answer.stderr.split())}")
    job_id = answer.stdout.split()[-1].partition(";")[0]
    folder.slurm_job.write_text(job_id)
    return job_id


def job_id_of(folder: RunFolder) -> str | None:
    return folder.slurm_job.read_text() if folder.slurm_job.exists() else None


def queue_state(job_id: str) -> str | None:
    """Such as `PENDING (Priority)`. None once the job has left the queue."""
    answer = _ask("squeue", "--noheader", f"--jobs={job_id}", f"--states={_ALIVE}", "--format=%T (%r)")
    if answer.returncode and "Invalid job id" not in answer.stderr:
        raise Failure(f"squeue failed: {' '.join(answer.stderr.split())}")
    return answer.stdout.strip().removesuffix(" (None)") or None


def cancel(job_id: str) -> None:
    _ask("scancel", job_id)


def own_batch_folder() -> RunFolder | None:
    """The run folder, if this process is what its `job.sbatch` started."""
    path = os.environ.get("GPTLAUNCH_BATCH")
    return RunFolder(path) if path and "SLURM_JOB_ID" in os.environ else None


def requeue_if_due(stop_signal: int, folder: RunFolder) -> bool:
    """SIGUSR1 is the warning of the time limit. SIGTERM is preemption or `scancel`, which only Slurm can tell apart."""
    job_id = os.environ["SLURM_JOB_ID"]
    shown = _ask("scontrol", "--oneliner", "show", "job", job_id).stdout
    is_preempted = re.search(r" PreemptTime=\d", shown) is not None
    if " JobState=RUNNING " not in shown or not (stop_signal == signal.SIGUSR1 or is_preempted):
        return False
    before = folder.read_status()
    # Requeueing ends this very process, so the status has to be written first.
    folder.update_status(state="queued", error=None)
    answer = _ask("scontrol", "requeue", job_id)
    if answer.returncode > 0:
        folder.update_status(
            state=before["state"], error=f"{before['error']} Requeueing failed: {answer.stderr.strip()}"
        )
    return answer.returncode <= 0
