"""Checks that a script's run can continue: it needs a complete checkpoint that the job's ranks can load."""

from collections.abc import Iterator
from typing import Any

from launcher.job.spec import Job
from launcher.preflight.inputs.start import Start
from launcher.problems import Fix, Problem, Refusal
from launcher.programs import program_of
from launcher.store.bucket.note import was_apart
from launcher.store.run.folder import RunFolder
from launcher.store.scripts.continuation import obstacle_to_loading
from launcher.store.scripts.notes import total_steps
from launcher.store.scripts.seals import Seal
from launcher.store.scripts.trainings import Trainings


def check_scripts_checkpoint(job: Job, start: Start, *, sees_ranks_files: bool) -> Iterator[Problem]:
    """Yield what keeps the script from loading its checkpoint.

    A checkpoint on a node's own disk is verified on that node, as the script starts.
    """
    if not (start.history and job.runs_users_script) or is_complete(job, start):
        return
    checkpoints = start.history.script_checkpoints()
    try:
        start.history.read_script_notes()
        seal = next(checkpoints.resumable(), None)
        is_seen = sees_ranks_files or all(one.path.is_relative_to(checkpoints.run) for one in checkpoints.resumable())
        # What a store has is fetched and checked as the job starts.
        if is_seen and not job.store:
            seal = checkpoints.newest_whole()[0]
    except Refusal as refusal:
        yield from refusal.problems
        return
    if seal and "engine" in seal.facts:
        yield from _check_layout(job, start.history, seal)


def _check_layout(job: Job, run: RunFolder, seal: Seal) -> Iterator[Problem]:
    before, demands = run.read_job().job, program_of(job).demands(job)
    now: dict[str, Any] = {"ranks": job.world_size}
    if job.script_args or job.accelerate_keys:
        changed = [name for name in ("backend", "zero") if getattr(job, name) != getattr(before, name)]
        if "backend" in changed:
            now["engine"] = "DeepSpeed" if job.backend == "deepspeed" else "DDP"
        if "zero" in changed and job.backend == "deepspeed":
            now["zero"] = job.zero
    if "global_batch" in demands:
        now["global_batch"] = demands["global_batch"]
    if obstacle := obstacle_to_loading(seal, now):
        names = ("nodes", "gpus", "backend", "zero")
        fix: Fix = {name: getattr(before, name) for name in names if getattr(before, name) != getattr(job, name)}
        yield Problem(obstacle, (fix,) if fix else ())


def advise_on_scripts_batch(job: Job, start: Start) -> Iterator[str]:
    if not (start.history and job.runs_users_script):
        return
    seal = start.history.script_checkpoints().newest()
    if seal and "global_batch" not in seal.facts and seal.facts.get("ranks", job.world_size) != job.world_size:
        yield (
            f"The run was saved on {seal.facts['ranks']} ranks, and the script has not reported its global batch. "
            f"It has to keep that, and its place in the data, on {job.world_size} by itself."
        )


def has_nothing_to_train(run: RunFolder) -> bool:
    """Return whether the run has completed, or lacks only an upload that can be made from this folder."""
    return run.read_status().get("state") == "completed" or (run.has_trained() and not was_apart(run.path))


def is_complete(job: Job, start: Start) -> bool:
    """Return whether the script has run to its end, and is asked for nothing more."""
    run = start.history
    if not (run and start.in_place and job.runs_users_script and has_nothing_to_train(run)):
        return False
    # A script may end itself before its last step, as at a time limit of its own.
    steps, last = total_steps(run.read_script_notes().settings), run.last_metrics()
    if steps and last and last["step"] < steps and not Trainings(run.script_checkpoints()).has_stopped_early:
        return False
    return _length_of(job) == _length_of(run.read_job().job)


def _length_of(job: Job) -> tuple[Any, ...]:
    steps = job.steps if program_of(job).takes_whole_job else program_of(job).options_given(job).get("steps")
    return steps, job.epochs, job.script, job.args
