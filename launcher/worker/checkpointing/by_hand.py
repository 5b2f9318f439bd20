"""Prepares the run folder as gptlaunch would have, when `launch.sh` is run by hand. Rank 0 does this."""

import os
from contextlib import ExitStack

from launcher.job.spec import Job
from launcher.problems import Failure
from launcher.store.checkpoints.folder import CheckpointFolder
from launcher.store.checkpoints.reader import Checkpoint
from launcher.store.checkpoints.search import Origin
from launcher.store.run.events import Noted, Warned


def claim_run(checkpoints: CheckpointFolder, job: Job) -> ExitStack:
    """Lock the run and prepare its folder for this launch. Return the lock, which lasts until it is closed."""
    run = checkpoints.run
    lock = run.lock()
    saved_step = run.last_saved_step()
    run.clear_control()
    if job.save:
        for warning in checkpoints.claim():
            run.messages.announce(Warned(warning))
    if run.read_status().get("state") == "completed":
        _start_again(checkpoints, job)
    else:
        run.update_status(saved_step=saved_step)
    run.note_launch()
    return lock


def _start_again(checkpoints: CheckpointFolder, job: Job) -> None:
    run = checkpoints.run
    if lost := _lost_beginning(checkpoints, job):
        raise Failure(f"The run has finished, and cannot start again: {lost}. Its results are left as they are.")
    earlier = run.new_earlier_folder()
    moved_to = checkpoints.set_aside_all(earlier)
    run.set_aside_results(earlier)
    text = f"The finished run's results are now in {earlier}."
    if moved_to and moved_to.parent != earlier:
        text += f" Its checkpoints are in {moved_to}."
    run.messages.announce(Noted(text))


def _lost_beginning(checkpoints: CheckpointFolder, job: Job) -> str | None:
    if origin := Origin.of(checkpoints.run):
        own = checkpoints.saved_by_run()
        newest = next((path for path in origin.checkpoints() if path not in own), None)
        if newest is None:
            return f"the checkpoint under {origin.path} that it began from is gone"
        if Checkpoint(newest).step >= job.steps:
            return f"{origin.path} has gone on to its end"
        return None
    first_weights = checkpoints.run.read_job().inputs.first_weights
    if job.init_from and not (first_weights and all(map(os.path.exists, first_weights))):
        return f"the weights of --init-from {job.init_from} are not at hand"
    return None
