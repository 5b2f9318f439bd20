"""Joins the ranks of a job that has no model: a proxy, or a calibration."""

import os
from pathlib import Path

from launcher.store.run.folder import RunFolder
from launcher.worker.ranks import Ranks


def join() -> tuple[RunFolder, Ranks]:
    folder = RunFolder(Path(os.environ["GPTLAUNCH_JOB"]).parent)
    return folder, Ranks(folder.read_job().job)
