"""Finds the checkpoint that `--resume` or `--load` continues from, and the run that it belongs to."""

import functools
import itertools
from pathlib import Path

from launcher.job.declaration import Trait
from launcher.job.options import options_with
from launcher.job.settings import Settings
from launcher.job.sources import saved_job_source
from launcher.job.spec import Job
from launcher.job.textfile import read_small_file
from launcher.preflight.inputs.start import Start
from launcher.problems import Refusal
from launcher.store.checkpoints.reader import STEP_TRACKER, list_checkpoints, step_of
from launcher.store.checkpoints.search import Origin, best_checkpoint, checkpoints_under, describe_missing
from launcher.store.run.folder import RunFolder
from launcher.store.run.mirror import Mirror
from launcher.store.run.saved_job import Parent, RunInputs

_KEPT_ON_RESUME = options_with(Trait.PINNED)


def find_start(asked: Settings) -> Start:
    start = Start.afresh()
    if asked["resume"] == "auto":
        start = _resume_if_begun(asked)
    elif asked["resume"]:
        start = _resume(asked)
    if not asked["load"]:
        return start
    if start.resumes is None and not asked["script"]:
        return _load(start, Path(asked["load"]), asked["checkpoint_dir"])
    if start.resumes and asked["resume"] != "auto":
        raise Refusal("--resume and --load both name a checkpoint to continue from. Give only one.")
    return start


def in_place(run: RunFolder) -> Start:
    saved, path = run.read_job(), run.path
    if isinstance(run, Mirror):
        saved, path = run.job_as_run(), run.real.path
    kept = [*_KEPT_ON_RESUME, "checkpoint_dir"]
    if saved.inputs.awaited:
        kept = ["checkpoint_dir"]
    elif saved.job.left_to_script:
        # The script derives its schedule from these options, so they must stay as they were given.
        left = {*saved.job.left_to_script, *saved.open_options}
        kept = [name for name in kept if name == "checkpoint_dir" or name not in left]
    if _goes_megatrons_way(saved.job):
        kept.append("load")
    # The run's job.json may be newer than its checkpoints: it holds the last launch's --steps.
    document = {name: value for name, value in saved.document.items() if name not in saved.inputs.masked_options}
    source = saved_job_source(document, f"the saved job {path}", [*kept, "store"])
    if "global_batch" in saved.job.left_to_script and _keeps_its_own_batch(run):
        values = {name: value for name, value in source.values.items() if name != "global_batch"}
        source = source._replace(values=values | {"accum": saved.job.accum})
    # A later launch in its folder does not change how the run began.
    inputs = RunInputs(
        run_id=saved.run_id, init_checkpoint=saved.inputs.init_checkpoint, init_files=saved.inputs.init_files
    )
    if origin := Origin.of(run):
        inputs = inputs._replace(resume=str(origin.path), parent=origin.parent)
    return Start(inputs, (source,), history=run, in_place=True)


def _keeps_its_own_batch(run: RunFolder) -> bool:
    """Return whether gptlaunch follows the script's trainer, which keeps a global batch that the job may not know."""
    return any("engine" in seal.facts for seal in itertools.islice(run.script_checkpoints().resumable(), 1))


def _goes_megatrons_way(job: Job) -> bool:
    """Return whether the job, like Megatron, continues from whatever its checkpoint folder holds when it begins."""
    return bool(job.load) and job.load == job.checkpoint_dir


def _resume_if_begun(asked: Settings) -> Start:
    if "out" not in asked:
        raise Refusal("--resume auto continues the run in --out, and there is no --out. Name the run folder with it.")
    run = RunFolder(asked["out"])
    if not run.holds_run():
        return Start.afresh()
    start = in_place(run)
    job = run.read_job().job
    if job.script:
        return start
    if checkpoints_under(run.path):
        return _from_own_newest(start, run)
    if run.last_saved_step():
        raise Refusal(describe_missing(run))
    if job.load and _goes_megatrons_way(job):
        # If --load is given again, `find_start` handles it next.
        if asked["load"]:
            return start
        return _load(start, Path(job.load), job.checkpoint_dir)
    if origin := Origin.of(run):
        if not origin.checkpoints():
            raise Refusal(origin.describe_loss())
        return start.resuming(origin.path, origin.checkpoints)
    return start


def _from_own_newest(start: Start, run: RunFolder) -> Start:
    start = start.resuming(run.path)
    if start.warnings or start.step >= run.last_saved_step():
        return start
    return start.with_warning(
        f"The run had saved step {run.last_saved_step()}, which is no longer among its checkpoints. "
        f"It goes back to step {start.step}."
    )


def _resume(asked: Settings) -> Start:
    path = Path(asked["resume"])
    if asked.origin("init_from") == "flags":
        raise Refusal("--resume continues a run's own weights, and --init-from takes another's. Give only one.")
    run = _run_around(path)
    if run is None:
        return _branch(path, None)
    if run.read_job().job.script:
        return _resume_script(run, path, asked)
    own = checkpoints_under(run.path)
    if not own and not checkpoints_under(path):
        if run.last_saved_step():
            raise Refusal(describe_missing(run))
        raise Refusal(f"{path} has saved no checkpoint. To start it over, use --resume auto --out {run.path}.")
    belongs_to_run = path == run.path or any(path in (saved, saved.parent) for saved in own)
    if not belongs_to_run:
        return _branch(path, None)
    if "out" in asked and Path(asked["out"]).resolve() != run.path.resolve():
        return _branch(path, run)
    if path not in own or path == _newest_whole(run):
        return _from_own_newest(in_place(run), run)
    if "out" in asked:
        raise Refusal(f"Resuming {path} in its own run would overwrite the later steps. Give a new --out.")
    return _branch(path, run)


def _resume_script(run: RunFolder, path: Path, asked: Settings) -> Start:
    again = f"--resume auto --out {run.path}"
    checkpoints = run.script_checkpoints()
    newest = checkpoints.newest() or next(checkpoints.resumable(), None)
    if newest is None and not run.has_trained():
        raise Refusal(f"The script has reported no checkpoint. To launch it again, use {again}.")
    is_elsewhere = Path(asked["out"] or run.path).resolve() != run.path.resolve()
    if is_elsewhere or path not in (run.path, newest and newest.path):
        raise Refusal(f"A script goes on only in its own run, from the checkpoint that it saved last. Use {again}.")
    return in_place(run)


def _run_around(path: Path) -> RunFolder | None:
    """Return the run that `path` belongs to. `path` may be the run, its checkpoint folder, or one checkpoint."""
    for folder in map(RunFolder, (path, *path.parents[:2])):
        if folder.holds_run():
            return folder
    return None


def _newest_whole(run: RunFolder) -> Path:
    with best_checkpoint(run.path) as (checkpoint, _):
        return checkpoint.path


def _branch(path: Path, parent: RunFolder | None) -> Start:
    start = Start.afresh().resuming(path).with_inputs(resume=str(path))
    assert start.resumes
    saved = start.resumes.saved_job
    if parent:
        start = start.with_inputs(parent=Parent(str(parent.path), parent.read_job().run_id))
        if path == parent.path:
            saved = parent.read_job()
    document = dict(saved.document)
    for name in saved.inputs.masked_options:
        if parent:
            document[name] = parent.read_job().document[name]
        else:
            del document[name]
            start = start.with_warning(f"The job's {name} held a secret, so {path} lacks it. Give it again.")
    source = saved_job_source(document, f"the saved job {path}", _KEPT_ON_RESUME)
    return start._replace(sources=(source,), history=parent)


def _load(start: Start, path: Path, checkpoint_dir: str | None) -> Start:
    is_own_folder = str(path) == checkpoint_dir
    if any(path.glob("iter_[0-9]*")) and not checkpoints_under(path):
        raise Refusal(f"{path} holds Megatron's own checkpoints, which gptlaunch cannot read. Name another folder.")
    if is_own_folder and not checkpoints_under(path):
        start = start.with_warning(f"{path} holds no checkpoint yet, so the job starts from its first step.")
        return start.with_inputs(resume=None)
    has_tracker = (path / STEP_TRACKER).is_file()
    start = start.resuming(path, functools.partial(_chosen_by_tracker, path) if has_tracker else None)
    assert start.resumes
    # Record the exact checkpoint: the ranks read no tracker, and take over a folder only if this path shows it.
    if has_tracker or (str(start.resumes.path.parent) == checkpoint_dir and not is_own_folder):
        path = start.resumes.path
    return start.with_shape_as_settings().with_inputs(resume=str(path), parent=None)


def _chosen_by_tracker(folder: Path) -> list[Path]:
    """Return the checkpoint that the step tracker names, and the earlier ones in case it is damaged."""
    named = folder / f"step-{read_small_file(folder / STEP_TRACKER, 'step tracker').strip()}"
    saved = list_checkpoints(folder)
    if named not in saved:
        raise Refusal(f"{folder / STEP_TRACKER} names {named}, which does not exist. Fix or remove that file.")
    return [path for path in saved if step_of(path) <= step_of(named)]
