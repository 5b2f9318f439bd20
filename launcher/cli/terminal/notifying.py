"""Runs the command of `--notify`, which can neither hold up a run nor fail it."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Mapping

from launcher.problems import Failure, Refusal
from launcher.results.status_document import status_document
from launcher.run_state import RunState, public_status
from launcher.schedulers import own_submission
from launcher.store.run.folder import RunFolder
from launcher.withheld import printed

_LIMIT_S = 60
# A queue ends all that a job has left running, so the last command gets this long first.
_LAST_WORD_S = 10
_running: list["subprocess.Popen[bytes]"] = []


def notify(folder: RunFolder, event: str, environment: Mapping[str, str]) -> None:
    with contextlib.suppress(OSError, Refusal, Failure, subprocess.TimeoutExpired):
        command, submission = folder.read_job().job.notify, own_submission(environment)
        if not command:
            return
        _running[:] = [process for process in _running if process.poll() is None]
        document = status_document(folder, RunState(public_status(folder), submission))
        log = folder.logs / "notify.log"
        log.touch(folder.logs.stat().st_mode & 0o666)
        with tempfile.TemporaryFile("w+") as given, log.open("ab") as output:
            print(printed(json.dumps(document)), file=given, flush=True)
            given.seek(0)
            process = subprocess.Popen(
                ["timeout", "--signal=KILL", str(_LIMIT_S), "bash", "-c", command],
                stdin=given,
                stdout=output,
                stderr=output,
                env={**environment, "GPTLAUNCH_EVENT": event, "GPTLAUNCH_RUN": os.path.abspath(folder.path)},
                start_new_session=True,
            )
        _running.append(process)
        if submission and event not in ("started", "restarted"):
            process.wait(_LAST_WORD_S)
