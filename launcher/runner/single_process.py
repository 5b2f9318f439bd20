"""Runs a worker module in one CPU process beside a run, and reads the file that it leaves there."""

import json
import os
import subprocess
import sys
from typing import Any

from launcher.hosts.machine import look_at_machine
from launcher.problems import Failure
from launcher.render.files import boot_command
from launcher.store.run.folder import RunFolder
from launcher.supervisor.failures import with_last_words

_LIMIT_S = 600


def run_single_process(folder: RunFolder, python: str | None, name: str) -> Any:
    """Return the content of the run's `NAME.json`. If it is missing, run `launcher.worker.probes.NAME` to write it."""
    result = folder.path / f"{name}.json"
    if not result.exists():
        env = {"GPTLAUNCH_JOB": str(folder.job_file), "RANK": name, "CUDA_VISIBLE_DEVICES": ""}
        env["OMP_NUM_THREADS"] = str(look_at_machine().cores)
        command = boot_command(python or sys.executable, f"launcher.worker.probes.{name}")
        try:
            subprocess.run(command, env=os.environ | env, capture_output=True, timeout=_LIMIT_S, check=True)
        except subprocess.SubprocessError:
            log = folder.logs / f"rank-{name}.log"
            raise Failure(with_last_words(f"The single-process {name} run failed.", log)) from None
    return json.loads(result.read_text())
