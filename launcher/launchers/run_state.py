"""Looks at and stops a run from outside, however it was launched."""

import os
import signal
import time
from typing import Any, NamedTuple

from launcher.job.secrets import masked_for
from launcher.launchers import submission_of
from launcher.launchers.base import QueueState, Submission
from launcher.problems import Failure, Refusal
from launcher.store.run_folder import RunFolder
from launcher.store.status import ACTIVE, Status

# Beyond the job's --grace: time to notice the request, and to end the ranks on every node.
_STOP_SLACK_S = 90


def open_run(path: str) -> RunFolder:
    folder = RunFolder(path)
    if not folder.holds_run():
        raise Refusal(
            f"{folder.path.absolute()} is not a run folder: it has no job.json. Runs are under runs/ by default."
        )
    return folder


class RunState(NamedTuple):
    status: Status
    # For a run that was handed to a queue: its job, and how that stands while it is there.
    submission: Submission | None = None
    in_queue: QueueState | None = None

    @property
    def is_active(self) -> bool:
        return self.status["state"] in ACTIVE

    def to_json(self) -> dict[str, Any]:
        document = dict(self.status)
        if self.submission:
            document[f"{self.submission.name}_job"] = self.submission.job_id
            document[f"{self.submission.name}_state"] = self.in_queue and self.in_queue.text
        return document


def public_status(folder: RunFolder) -> Status:
    """Earlier releases stored an error as the rank gave it, secrets and all."""
    status: Status = {"state": "not started", "error": None}
    status.update(folder.read_status())
    if status["error"] and folder.holds_run():
        status["error"] = masked_for(folder.read_job().job, status["error"], os.environ)
    return status


def current_state(folder: RunFolder) -> RunState:
    """`status.json`, corrected where its writer was ended before it could say so."""
    submission = submission_of(folder)
    in_queue = None
    if submission and folder.read_status().get("state") in ACTIVE:
        in_queue = submission.queue_state()
    is_alive = in_queue is not None or folder.is_locked()
    status = public_status(folder)
    if status["state"] in ACTIVE and not is_alive:
        owner = submission or "The process that ran it"
        status["state"] = "interrupted"
        status["error"] = f"{owner} ended without a word: it was cancelled or killed."
    elif in_queue and in_queue.is_waiting:
        status["state"] = "queued"
    return RunState(status, submission, in_queue)


def stop(folder: RunFolder) -> RunState:
    """Asks for a save and a stop, and returns once it has happened."""
    deadline = time.monotonic() + folder.read_job().job.grace + _STOP_SLACK_S
    while (state := current_state(folder)).is_active:
        if state.status["state"] == "queued" and state.submission and state.in_queue:
            state.submission.cancel()
            folder.update_status(state="interrupted", error="Stopped while it was in the queue.", signal=signal.SIGTERM)
        elif time.monotonic() > deadline:
            raise Failure(f"{folder.path} was asked to stop, and is still running. See `gptlaunch logs`.")
        else:
            # Asked anew each time, since a restart clears the request.
            folder.request_stop(signal.SIGTERM)
            time.sleep(1)
    return state
