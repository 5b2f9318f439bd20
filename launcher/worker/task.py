"""Runs a queued command, such as `prepare`, and keeps its result in the run folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

from launcher.problems import Failure
from launcher.programs.task import TASK_RESULT
from launcher.store.files import write_whole
from launcher.store.run.folder import RunFolder

# With these, a library would take the command for one rank of many.
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


def main() -> None:
    folder = RunFolder(Path(os.environ["GPTLAUNCH_JOB"]).parent)
    name, *arguments = folder.read_job().job.args
    environment = {key: value for key, value in os.environ.items() if key not in _OF_A_RANK}
    command = [sys.executable, "-P", "-m", "launcher", name, "--json", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=environment)
    # The command has explained itself, and a traceback from here would add nothing.
    sys.tracebacklimit = 0
    if not done.stdout:
        raise Failure(
            f"`gptlaunch {name}` ended with {done.returncode}, and gave no result. It may need more --memory."
        )
    if done.returncode:
        raise Failure(" ".join(json.loads(done.stdout)["errors"]))
    write_whole(folder.path / TASK_RESULT, done.stdout)
