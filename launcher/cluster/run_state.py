"""Looks at and stops a run from outside, however it was launched."""

import os
import signal
import time
from typing import Any

from launcher.cluster import slurm
from launcher.job.problems import Failure, Refusal
from launcher.job.secrets import masked_for
from launcher.job.spec import Job
from launcher.store.run_folder import RunFolder

ACTIVE = ("queued", "running")
# Beyond the job's --grace: time to notice the request, and to end the ranks on every node.
_STOP_SLACK_S = 90


def open_run(path: str) -> RunFolder:
    folder = RunFolder(path)
    if not folder.holds_run():
        raise Refusal(
            f"{folder.path.absolute()} is not a run folder: it has no job.json. Runs are under runs/ by default."
        )
    return folder


def public_status(folder: RunFolder) -> dict[str, Any]:
    """Earlier releases stored an error as the rank gave it, secrets and all."""
    status: dict[str, Any] = {"state": "not started", "error": None} | folder.read_status()
    if status["error"] and folder.holds_run():
        status["error"] = masked_for(Job.from_json(folder.read_job()), status["error"], os.environ)
    return status


def current_status(folder: RunFolder) -> dict[str, Any]:
    """`status.json`, corrected where its writer was ended before it could say so."""
    job_id = slurm.job_id_of(folder)
    in_queue = slurm.queue_state(job_id) if job_id and folder.read_status().get("state") in ACTIVE else None
    is_alive = in_queue or folder.is_locked()
    status = public_status(folder)
    if status["state"] in ACTIVE and not is_alive:
        owner = f"Slurm job {job_id}" if job_id else "The process that ran it"
        status |= {"state": "interrupted", "error": f"{owner} ended without a word: it was cancelled or killed."}
    elif in_queue and in_queue.startswith("PENDING"):
        status["state"] = "queued"
    return status | ({"slurm_job": job_id, "slurm_state": in_queue} if job_id else {})


def stop(folder: RunFolder) -> dict[str, Any]:
    """Asks for a save and a stop, and returns the status once it has happened."""
    deadline = time.monotonic() + Job.from_json(folder.read_job()).grace + _STOP_SLACK_S
    while (status := current_status(folder))["state"] in ACTIVE:
        if status["state"] == "queued" and status.get("slurm_state"):
            slurm.cancel(status["slurm_job"])
            folder.update_status(state="interrupted", error="Stopped while it was in the queue.", signal=signal.SIGTERM)
        elif time.monotonic() > deadline:
            raise Failure(f"{folder.path} was asked to stop, and is still running. See `gptlaunch logs`.")
        else:
            # Asked anew each time, since a restart clears the request.
            folder.request_stop(signal.SIGTERM)
            time.sleep(1)
    return status
