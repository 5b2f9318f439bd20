"""Joins the ranks of a job that has no model: a proxy, or a calibration."""

import json
import os
from pathlib import Path
from typing import Any

from launcher.job.spec import Job
from launcher.store.run_folder import RunFolder
from launcher.worker.ranks import Ranks


def join() -> tuple[RunFolder, Ranks, Any]:
    """The last is what the command asked of them."""
    folder = RunFolder(Path(os.environ["GPTLAUNCH_JOB"]).parent)
    job = Job.from_json(folder.read_job())
    return folder, Ranks(job), json.loads(job.args[0])
