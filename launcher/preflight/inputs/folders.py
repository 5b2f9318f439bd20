"""Chooses and checks the folders that a job writes to: its run folder and its checkpoint folder."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.preflight.inputs.start import Start
from launcher.problems import Problem
from launcher.programs import program_of
from launcher.store.checkpoints.folder import CheckpointFolder, loaded_by
from launcher.store.checkpoints.search import checkpoints_under
from launcher.store.run.folder import RunFolder, new_run_path
from launcher.store.scripts.folders import ScriptFolder


def choose_out(settings: Settings, start: Start) -> str:
    if start.in_place and start.history:
        return str(start.history.path)
    return str(settings["out"] or new_run_path())


def checkpoint_folder(job: Job, start: Start, *, begins_now: bool) -> CheckpointFolder | None:
    """Return the folder that the built-in trainer will save into, if it is to be checked and claimed now."""
    if not job.saves_checkpoints:
        return None
    run = RunFolder(job.out)
    # Of the ways to start from a checkpoint, only --load continues in another run's folder.
    loads = loaded_by(job, start.inputs) if job.load or start.in_place else None
    assert start.inputs.run_id
    folder = CheckpointFolder(run.checkpoints(job), run, start.inputs.run_id, loads)
    # Jobs that take a folder over are queued one behind another, so each claims it only when its turn comes.
    if folder.takes_over() and not begins_now:
        return None
    return folder


def script_folders(job: Job, start: Start) -> list[ScriptFolder]:
    """Return the folders that a script is known to save into, before it has run."""
    paths = dict.fromkeys(map(Path, program_of(job).folders_saved_into(job)))
    if start.in_place and start.history and job.runs_users_script:
        paths |= {seal.path.parent: None for seal in itertools.islice(start.history.script_checkpoints().seals(), 1)}
    return [ScriptFolder(path, Path(job.out), str(start.inputs.run_id)) for path in paths]


def check_folders(job: Job, start: Start, *, begins_now: bool) -> Iterator[Problem]:
    # Node 0 may have filled the folder already.
    if job.node_rank:
        return
    folder = RunFolder(job.out)
    if start.in_place:
        before = folder.checkpoints(folder.read_job().job)
        may_have_saved = job.script
        if folder.checkpoints(job) != before and (may_have_saved or checkpoints_under(folder.path)):
            yield Problem(f"The run keeps its checkpoints in {before}. To move, give a new --out.")
            return
    elif folder.path.exists() and not folder.path.is_dir():
        yield Problem(f"--out {job.out} is a file. Name a new folder.")
        return
    elif folder.holds_run():
        advice = "Continue it with --resume auto, or give another --out."
        if folder.is_only_rendered():
            advice = (
                "It was written by a dry run, and has not begun. Start it with --resume auto, or give another --out. "
                "To write it anew, remove it, unless you have already submitted it by hand."
            )
        yield Problem(f"{job.out} already holds a run. {advice}")
        return
    elif not folder.is_unused():
        yield Problem(f"--out {job.out} is not empty, and nothing is ever overwritten. Name a new folder.")
    checkpoints = checkpoint_folder(job, start, begins_now=begins_now)
    if checkpoints and (obstacle := checkpoints.obstacle()):
        yield Problem(obstacle)
    for script_folder in script_folders(job, start):
        if obstacle := script_folder.obstacle(time.time()):
            yield Problem(obstacle)
