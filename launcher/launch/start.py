"""What a job starts from: nothing, a run to continue, or another model's weights."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.data.streams import Stream
from launcher.data.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from launcher.job.deepspeed_optimizer import other_optimizer
from launcher.job.problems import Problem, Refusal, flag
from launcher.job.settings import Settings, Source
from launcher.job.sources import saved_job_source
from launcher.job.spec import SHAPE, Job
from launcher.job.textfile import read_small_file
from launcher.store.checkpoint import STEP_TRACKER, Checkpoint, list_checkpoints, run_id_of, step_of
from launcher.store.checkpoint_search import Origin, Parent, best_checkpoint, checkpoints_under, describe_missing
from launcher.store.hub import NotDownloaded
from launcher.store.run_folder import RunFolder

# Derived when the run began, and not to be derived again from other steps, data or sequence length.
_KEPT_ON_RESUME = ("vocab", "max_positions", "decay_steps", "warmup_steps", "tokenizer")
# How the run began, which a later launch in its folder does not change.
_KEPT_INPUTS = ("init_checkpoint", "init_files")


@dataclass
class Start:
    # Settings that lie beneath the user's.
    sources: list[Source] = field(default_factory=list)
    # The shape of the weights that will be loaded, and what to call them.
    shape: dict[str, int] = field(default_factory=dict)
    label: str = ""
    tokenizer: Tokenizer | None = None
    # True if the model may have a tokenizer that is not downloaded.
    awaits_tokenizer: bool = False
    resumes: Checkpoint | None = None
    # The run whose metrics lead up to that checkpoint, and whether the job goes on in its folder.
    history: RunFolder | None = None
    in_place: bool = False
    # For the workers, in job.json.
    inputs: dict[str, Any] = field(default_factory=lambda: {"run_id": os.urandom(8).hex()})
    warnings: list[str] = field(default_factory=list)

    def take_weights(self, path: Path, candidates: Callable[[], list[Path]] | None = None) -> Checkpoint:
        with best_checkpoint(path, candidates) as (checkpoint, warnings):
            if checkpoint.tokenizer.exists():
                self.tokenizer = load_tokenizer(str(checkpoint.tokenizer))
        self.shape = {name: getattr(checkpoint.job, name) for name in SHAPE}
        self.label = str(checkpoint.path)
        self.warnings += warnings
        return checkpoint

    def go_on_in(self, run: RunFolder) -> None:
        saved = run.read_job()
        self.history, self.in_place = run, True
        kept: tuple[str, ...] = (*_KEPT_ON_RESUME, "checkpoint_dir")
        if _goes_megatrons_way(saved):
            kept += ("load",)
        # Its job.json may be newer than its checkpoints: it holds the last launch's --steps.
        self.sources = [saved_job_source(saved, f"the saved job {run.path}", kept)]
        self.inputs = {name: value for name, value in saved.get("inputs", {}).items() if name in _KEPT_INPUTS}
        self.inputs["run_id"] = run_id_of(saved)
        if origin := Origin.of(run):
            self.inputs["resume"] = str(origin.path)
            self.inputs["parent"] = origin.parent and origin.parent._asdict()


def _goes_megatrons_way(saved_job: dict[str, Any]) -> bool:
    """It continues from whatever its checkpoint folder holds when it begins."""
    return bool(saved_job.get("load")) and saved_job["load"] == saved_job.get("checkpoint_dir")


def find_start(asked: Settings, *, offline: bool, may_fetch_shape: bool) -> Start:
    start = Start()
    if asked["resume"] == "auto":
        _resume_if_begun(start, asked)
    elif asked["resume"]:
        _resume(start, asked)
    if asked["load"] and start.resumes is None and not asked["script"]:
        _load(start, Path(asked["load"]), asked["checkpoint_dir"])
    elif asked["load"] and asked["resume"] != "auto" and start.resumes:
        raise Refusal("--resume and --load both name a checkpoint to continue from. Give only one.")
    saved = start.sources[-1].values if start.sources else {}
    if asked["script"] or saved.get("script"):
        return start
    saved_model = saved.get("init_from")
    if start.resumes is None and (model := asked["init_from"] or saved_model):
        _init_from(start, model, asked, offline, may_fetch_shape)
    return start


def _resume_if_begun(start: Start, asked: Settings) -> None:
    if "out" not in asked:
        raise Refusal("--resume auto continues the run in --out, and there is no --out. Name the run folder with it.")
    run = RunFolder(asked["out"])
    if not run.holds_run():
        return
    start.go_on_in(run)
    if run.read_job().get("script"):
        return
    if checkpoints_under(run.path):
        _take_own_newest(start, run)
    elif run.last_saved_step():
        raise Refusal(describe_missing(run))
    elif _goes_megatrons_way(saved := run.read_job()):
        # A --load that is given again is followed next.
        if not asked["load"]:
            _load(start, Path(saved["load"]), saved["checkpoint_dir"])
    elif origin := Origin.of(run):
        if not origin.checkpoints():
            raise Refusal(origin.describe_loss())
        start.resumes = start.take_weights(origin.path, origin.checkpoints)


def _take_own_newest(start: Start, run: RunFolder) -> None:
    start.resumes = start.take_weights(run.path)
    if not start.warnings and start.resumes.step < run.last_saved_step():
        start.warnings.append(
            f"The run had saved step {run.last_saved_step()}, which is no longer among its checkpoints. "
            f"It goes back to step {start.resumes.step}."
        )


def _resume(start: Start, asked: Settings) -> None:
    path = Path(asked["resume"])
    if asked.origin("init_from") == "flags":
        raise Refusal("--resume continues a run's own weights, and --init-from takes another's. Give only one.")
    run = next((RunFolder(folder) for folder in (path, *path.parents[:2]) if RunFolder(folder).holds_run()), None)
    if run and run.read_job().get("script"):
        raise Refusal(f"A script keeps its own checkpoints. To launch it again, use --resume auto --out {run.path}.")
    own = checkpoints_under(run.path) if run else []
    if run and not own and not checkpoints_under(path):
        if run.last_saved_step():
            raise Refusal(describe_missing(run))
        raise Refusal(f"{path} has saved no checkpoint. To start it over, use --resume auto --out {run.path}.")
    if run is None or not (path == run.path or any(path in (saved, saved.parent) for saved in own)):
        _branch(start, path, None)
        return
    same_out = "out" in asked and Path(asked["out"]).resolve() == run.path.resolve()
    if same_out or "out" not in asked:
        if path not in own or path == _newest_whole(run):
            start.go_on_in(run)
            _take_own_newest(start, run)
            return
        if same_out:
            raise Refusal(f"Resuming {path} in its own run would overwrite the later steps. Give a new --out.")
    _branch(start, path, run)


def _newest_whole(run: RunFolder) -> Path:
    with best_checkpoint(run.path) as (checkpoint, _):
        return checkpoint.path


def _branch(start: Start, path: Path, parent: RunFolder | None) -> None:
    start.resumes, start.history = start.take_weights(path), parent
    saved = parent.read_job() if parent and path == parent.path else start.resumes.manifest["job"]
    start.sources = [saved_job_source(saved, f"the saved job {path}", _KEPT_ON_RESUME)]
    start.inputs["resume"] = str(path)
    if parent:
        start.inputs["parent"] = Parent(str(parent.path), run_id_of(parent.read_job()))._asdict()


def _load(start: Start, path: Path, checkpoint_dir: str | None) -> None:
    is_own_folder = str(path) == checkpoint_dir
    if any(path.glob("iter_[0-9]*")) and not checkpoints_under(path):
        raise Refusal(f"{path} holds Megatron's own checkpoints, which gptlaunch cannot read. Name another folder.")
    if is_own_folder and not checkpoints_under(path):
        start.warnings.append(f"{path} holds no checkpoint yet, so the job starts from its first step.")
        start.inputs.pop("resume", None)
        return
    has_tracker = (path / STEP_TRACKER).is_file()
    start.resumes = start.take_weights(path, functools.partial(_chosen_by_tracker, path) if has_tracker else None)
    # The ranks go by what is noted here: they read no tracker, and take over no folder that they cannot see in it.
    if has_tracker or (str(start.resumes.path.parent) == checkpoint_dir and not is_own_folder):
        path = start.resumes.path
    start.sources.insert(0, Source(start.label, "preset", start.shape))
    start.inputs |= {"resume": str(path), "parent": None}


def _chosen_by_tracker(folder: Path) -> list[Path]:
    """The step that it names, and the ones before it in case that is damaged."""
    named = folder / f"step-{read_small_file(folder / STEP_TRACKER, 'step tracker').strip()}"
    saved = list_checkpoints(folder)
    if named not in saved:
        raise Refusal(f"{folder / STEP_TRACKER} names {named}, which does not exist. Mend or remove that file.")
    return [path for path in saved if step_of(path) <= step_of(named)]


def _init_from(start: Start, model: str, asked: Settings, offline: bool, may_fetch_shape: bool) -> None:
    start.inputs = {name: value for name, value in start.inputs.items() if not name.startswith("init_")}
    if model.startswith("/") and (RunFolder(model).holds_run() or checkpoints_under(Path(model))):
        checkpoint = start.take_weights(Path(model))
        if checkpoint.has_mislabelled_weights:
            raise Refusal(checkpoint.describe_mislabelling())
        start.inputs["init_checkpoint"] = str(checkpoint.path)
    else:
        is_shape_given = all(name in asked for name in SHAPE)
        try:
            _init_from_huggingface(start, model, offline, may_fetch_shape and not is_shape_given)
        except NotDownloaded:
            if not (start.shape or is_shape_given):
                raise Refusal(
                    f"The shape of --init-from {model} is not known: its config.json is not downloaded, and a dry run "
                    f"contacts no host. Fetch it with `gptlaunch plan --init-from {model}`, or give the shape by a "
                    f"--preset or by {', '.join(map(flag, SHAPE))}."
                ) from None
            start.awaits_tokenizer = start.tokenizer is None
            start.warnings.append(f"{model} is not fully downloaded, so its weights are not checked.")
    if start.shape:
        start.sources.insert(0, Source(start.label, "preset", start.shape))


def _init_from_huggingface(start: Start, model: str, offline: bool, may_fetch_shape: bool) -> None:
    from launcher.store import huggingface
    from launcher.store.weights import weight_shapes

    start.shape, start.label = huggingface.read_shape(model, offline=offline and not may_fetch_shape), model
    start.tokenizer = find_tokenizer(model, offline=offline)
    if start.tokenizer is None:
        start.warnings.append(f"{model} has no tokenizer.json. Check that --data and --tokenizer suit it.")
    files = huggingface.fetch_weights(model, offline=offline)
    huggingface.check_weights(files, weight_shapes(Job.from_json(start.shape)))
    start.inputs["init_files"] = [str(file) for file in files]


def check_start(job: Job, start: Start) -> Iterator[Problem]:
    for name, value in start.shape.items():
        if getattr(job, name) != value:
            message = f"{flag(name)} is {getattr(job, name)}, but the weights of {start.label} have {value}."
            yield Problem(message, ({name: value},), reads=(name,))
    if start.resumes and start.resumes.has_mislabelled_weights and not start.resumes.is_packed_as(job):
        yield Problem(start.resumes.describe_mislabelling())
    done = start.resumes.step if start.resumes else 0
    if job.steps < done or (job.steps == done and not start.in_place and not job.load):
        message = f"--steps {job.steps} counts the whole job, and {start.label} has already made {done}."
        yield Problem(message, ({"steps": 2 * done},), reads=("steps",))


def advise_on_start(job: Job, start: Start, streams: Sequence[Stream]) -> Iterator[str]:
    if start.resumes is None:
        return
    before = [Stream.from_json(stream) for stream in start.resumes.manifest["job"]["inputs"]["data"]]
    if len(before) != len(streams) or not all(map(Stream.has_content_of, streams, before)):
        was, now = (", ".join(stream.label for stream in side) for side in (before, streams))
        change = f"the content of {now} has changed" if was == now else f"it was {was} and is {now}"
        yield f"The data differs from the checkpoint's: {change}. The losses will not continue the old curve."
    saved_with = other_optimizer(start.resumes.job)
    if saved_with != other_optimizer(job):
        yield f"The checkpoint has another optimizer's state ({saved_with or 'AdamW'}), so this one starts afresh."
    elif saved_with and "other_optimizer" not in start.resumes.manifest:
        yield f"The checkpoint is from before gptlaunch 0.3, and holds no state for {saved_with}, which starts afresh."
    if job.steps == start.resumes.step and job.load and not start.in_place:
        yield f"{start.label} has already made all {job.steps} steps, so none is left to train."
    if job.steps > job.decay_steps and job.schedule != "constant":
        yield (
            f"The run keeps its schedule, so the learning rate stays at {job.min_lr:g} after step {job.decay_steps}. "
            f"--decay-steps {job.steps} stretches it."
        )
