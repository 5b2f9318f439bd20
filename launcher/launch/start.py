"""What a job starts from: nothing, a run to continue, or another model's weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.data.streams import Stream
from launcher.data.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from launcher.job.problems import Problem, Refusal, flag
from launcher.job.settings import Settings, Source
from launcher.job.sources import saved_job_source
from launcher.job.spec import SHAPE, Job
from launcher.job.textfile import read_small_file
from launcher.store.checkpoint import Checkpoint, checkpoints_under, newest_good, require_checkpoint
from launcher.store.hub import NotDownloaded
from launcher.store.run_folder import RunFolder

# Derived when the run began, and not to be derived again from other steps, data or sequence length.
_KEPT_ON_RESUME = ("vocab", "max_positions", "decay_steps", "warmup_steps", "tokenizer")


@dataclass
class Start:
    # Settings that lie beneath the user's.
    sources: list[Source] = field(default_factory=list)
    # The shape of the weights that will be loaded, and what to call them.
    shape: dict[str, int] = field(default_factory=dict)
    label: str = ""
    tokenizer: Tokenizer | None = None
    resumes: Checkpoint | None = None
    # The run whose metrics lead up to that checkpoint, and whether the job goes on in its folder.
    history: RunFolder | None = None
    in_place: bool = False
    # For the workers, in job.json.
    inputs: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def take_weights_of(self, checkpoint: Checkpoint) -> None:
        self.shape = {name: getattr(checkpoint.job, name) for name in SHAPE}
        self.label = str(checkpoint.path)
        self.tokenizer = load_tokenizer(str(checkpoint.tokenizer)) if checkpoint.tokenizer.exists() else None


def find_start(asked: Settings, *, offline: bool) -> Start:
    start = Start()
    if asked["resume"] == "auto":
        _resume_if_begun(start, asked)
    elif asked["resume"]:
        _resume(start, asked)
    if asked["load"] and start.resumes is None and not asked["script"]:
        _load(start, asked)
    elif asked["load"] and asked["resume"] != "auto" and start.resumes:
        raise Refusal("--resume and --load both name a checkpoint to continue from. Give only one.")
    if asked["script"] or (start.sources and start.sources[0].values.get("script")):
        return start
    saved_model = start.sources[0].values.get("init_from") if start.sources else None
    if start.resumes is None and (model := asked["init_from"] or saved_model):
        _init_from(start, model, offline)
    return start


def _resume_if_begun(start: Start, asked: Settings) -> None:
    if "out" not in asked:
        raise Refusal("--resume auto continues the run in --out, and there is no --out. Name the run folder with it.")
    run = RunFolder(asked["out"])
    if not run.holds_run():
        return
    saved = run.read_job()
    # A run that continues another, and has saved nothing of its own yet, still starts from that one.
    origin = run.path if checkpoints_under(run.path) else saved.get("inputs", {}).get("resume")
    if origin and not saved.get("script"):
        _continue(start, Path(origin), run, in_place=True)
    else:
        start.sources, start.in_place = [_saved_source(saved, run.job_file, in_place=True)], True


def _resume(start: Start, asked: Settings) -> None:
    path = Path(asked["resume"])
    if asked.origin("init_from") == "flags":
        raise Refusal("--resume continues a run's own weights, and --init-from takes another's. Give only one.")
    run = next((RunFolder(folder) for folder in (path, *path.parents[:2]) if RunFolder(folder).holds_run()), None)
    if run and run.read_job().get("script"):
        raise Refusal(f"A script keeps its own checkpoints. To launch it again, use --resume auto --out {run.path}.")
    if run and not checkpoints_under(path):
        raise Refusal(f"{path} has saved no checkpoint. To start it over, use --resume auto --out {run.path}.")
    newest = newest_good(run.path)[0] if run and path != run.path else None
    is_newest = run is not None and (
        path == run.path or (newest is not None and path in (newest.path, newest.path.parent))
    )
    same_out = run is not None and "out" in asked and Path(asked["out"]).resolve() == run.path.resolve()
    if same_out and not is_newest:
        raise Refusal(f"Resuming {path} in its own run would overwrite the later steps. Give a new --out.")
    _continue(start, path, run, in_place=is_newest and (same_out or "out" not in asked))


def _load(start: Start, asked: Settings) -> None:
    path = Path(asked["load"])
    if asked["load"] == asked["checkpoint_dir"] and not checkpoints_under(path):
        start.warnings.append(f"{path} holds no checkpoint yet, so the job starts from its first step.")
        return
    # Megatron's callers write this file to choose a step.
    tracker = path / "latest_checkpointed_iteration.txt"
    if tracker.is_file():
        path = path / f"step-{read_small_file(tracker, 'step tracker').strip()}"
    start.resumes, start.warnings = require_checkpoint(path)
    start.take_weights_of(start.resumes)
    start.sources.insert(0, Source(start.label, "preset", start.shape))
    start.inputs["resume"] = str(path)


def _continue(start: Start, path: Path, run: RunFolder | None, *, in_place: bool) -> None:
    start.resumes, start.warnings = require_checkpoint(path)
    start.take_weights_of(start.resumes)
    start.history, start.in_place = run, in_place
    # A run's job.json may be newer than its checkpoints: it holds the last launch's --steps.
    saved = run.read_job() if run and (in_place or path == run.path) else start.resumes.manifest["job"]
    start.sources = [_saved_source(saved, path, in_place=in_place)]
    # A resumed run that has not saved yet must, after a crash, go back to the same checkpoint.
    start.inputs["resume"] = str(path)


def _saved_source(saved: dict[str, Any], path: Path, *, in_place: bool) -> Source:
    return saved_job_source(saved, f"the saved job {path}", (*_KEPT_ON_RESUME, *["checkpoint_dir"] * in_place))


def _init_from(start: Start, model: str, offline: bool) -> None:
    if model.startswith("/") and (RunFolder(model).holds_run() or checkpoints_under(Path(model))):
        checkpoint, start.warnings = require_checkpoint(Path(model))
        start.take_weights_of(checkpoint)
        start.inputs["init_checkpoint"] = str(checkpoint.path)
    else:
        try:
            _init_from_huggingface(start, model, offline)
        except NotDownloaded:
            start.warnings.append(f"{model} is not fully downloaded, and a dry run contacts no host to check it.")
    if start.shape:
        start.sources.insert(0, Source(start.label, "preset", start.shape))


def _init_from_huggingface(start: Start, model: str, offline: bool) -> None:
    from launcher.store import huggingface
    from launcher.store.weights import weight_shapes

    start.shape, start.label = huggingface.read_shape(model, offline=offline), model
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
    done = start.resumes.step if start.resumes else 0
    if job.steps < done or (job.steps == done and not start.in_place and not job.load):
        message = f"--steps {job.steps} counts the whole job, and {start.label} has already made {done}."
        yield Problem(message, ({"steps": 2 * done},), reads=("steps",))


def advise_on_start(job: Job, start: Start, streams: Sequence[Stream]) -> Iterator[str]:
    if start.resumes is None:
        return
    before = [Stream.from_json(stream) for stream in start.resumes.manifest["job"]["inputs"]["data"]]
    if [stream.identity for stream in before] != [stream.identity for stream in streams]:
        was, now = (", ".join(stream.label for stream in side) for side in (before, streams))
        change = f"the content of {now} has changed" if was == now else f"it was {was} and is {now}"
        yield f"The data differs from the checkpoint's: {change}. The losses will not continue the old curve."
    if job.steps == start.resumes.step and job.load:
        yield f"{start.label} has already made all {job.steps} steps, so none is left to train."
    if job.steps > job.decay_steps and job.schedule != "constant":
        yield (
            f"The run keeps its schedule, so the learning rate stays at {job.min_lr:g} after step {job.decay_steps}. "
            f"--decay-steps {job.steps} stretches it."
        )
