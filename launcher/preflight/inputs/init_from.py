"""Finds the weights that a new job starts with (`--init-from`), and the shape of a named model (`--model`)."""

import os
from pathlib import Path

from launcher.data.tokenizer import find_tokenizer
from launcher.job.hosts import name_some
from launcher.job.settings import Settings, Source
from launcher.job.values import is_store_url
from launcher.preflight.inputs.start import Start
from launcher.problems import Refusal, flag
from launcher.store.bucket.note import STORE_NOTE
from launcher.store.checkpoints.search import is_run_or_checkpoint, model_of_script
from launcher.store.files import reason
from launcher.store.huggingface.base_model import COMPANIONS, BaseModel, read_companion
from launcher.store.huggingface.drafts import drafting
from launcher.store.huggingface.hub import HubAccess, NotDownloaded, find_files
from launcher.store.scripts.result import SavedModel

_SIZES = ("layers", "hidden", "heads", "vocab", "max_positions")


def shape_of_model(name: str, hub: HubAccess, *, is_for_script: bool) -> Source:
    from launcher.store.huggingface import model_folder

    try:
        model = model_folder.read_model(name, hub, "--model", is_for_script=is_for_script).model
    except NotDownloaded:
        raise Refusal(
            f"The shape of --model {name} is not known: its config.json is not downloaded, and a dry run contacts no "
            f"host. Fetch it with `gptlaunch plan --model {name}`, or give the path of a config.json."
        ) from None
    return Source(f"--model {name}", "preset", model.shape)


def with_first_weights(start: Start, asked: Settings, hub: HubAccess, *, may_fetch_shape: bool) -> Start:
    """Return the start with the weights of --init-from, if the job takes any.

    `may_fetch_shape` allows a model's config.json to be downloaded even if the hub is otherwise offline.
    """
    saved = Settings(start.sources)
    name = asked["init_from"] or saved["init_from"]
    takes_weights = not asked["script"] and not saved["script"]
    if start.resumes or not (name and takes_weights):
        return start
    start, label = start.with_inputs(init_checkpoint=None, init_files=()), name
    if is_store_url(name) or (name.startswith("/") and os.path.exists(f"{name}/{STORE_NOTE}")):
        start, name, has_weights = _fetched(start, name, with_weights=not hub.offline)
        if not has_weights:
            shape = shape_of_model(name, hub, is_for_script=False).values
            start = start._replace(shape=shape, label=label, tokenizer=find_tokenizer(name, hub))
            return start.with_shape_as_settings().with_warning(f"The weights of {label} are not fetched, nor checked.")
    if saved_model := model_of_script(Path(name)):
        return _from_scripts_model(start, Path(name), saved_model, asked, hub, may_fetch_shape)
    if is_run_or_checkpoint(name):
        return _from_checkpoint(start, Path(name))
    return _from_huggingface(start, name, asked, hub, may_fetch_shape)


def _fetched(start: Start, name: str, *, with_weights: bool) -> tuple[Start, str, bool]:
    """Return a folder for a store's model, and whether it has the weights. It lasts, since the job may be queued."""
    from launcher.preflight.inputs.stored_run import asking_store
    from launcher.store.bucket import reading, views

    url = reading.url_to_read(name)
    if url is None:
        return start, name, True
    folder = views.usual_view(views.split_checkpoint(url)[0]).path
    if not with_weights and (described := asking_store(lambda: reading.fetch_description(url, folder))):
        return start, str(described), False
    path, warnings = asking_store(lambda: reading.fetch_model(url, folder))
    return start._replace(warnings=(*start.warnings, *warnings)), str(path), True


def _from_checkpoint(start: Start, path: Path) -> Start:
    start = start.resuming(path)
    checkpoint = start.resumes
    assert checkpoint
    checkpoint.refuse_if_mislabelled()
    # Only the checkpoint's weights are taken, and the job begins at step 1.
    start = start._replace(resumes=None)
    return start.with_inputs(init_checkpoint=str(checkpoint.path)).with_shape_as_settings()


def _from_scripts_model(
    start: Start, run: Path, saved: SavedModel, asked: Settings, hub: HubAccess, may_fetch_shape: bool
) -> Start:
    """Start from a script's model. If the ranks cannot read it as it is, a launch writes it into that run."""
    from launcher.worker.conversion import base_of, write_model

    for warning in saved.warnings:
        start = start.with_warning(warning)
    # A checkpoint may be rotated away while this job waits in a queue.
    is_ready = not (saved.is_checkpoint or saved.is_adapter) and (saved.path / "tokenizer.json").exists()
    folder = saved.path if is_ready else run / "exported" / f"step-{saved.step}-{saved.path.stat().st_mtime_ns:x}"
    if not folder.exists() and hub.offline:
        described = base_of(saved) if saved.is_adapter else str(saved.files)
        shape = shape_of_model(described, hub, is_for_script=False).values
        tokenizer = find_tokenizer(str(saved.files), hub) or find_tokenizer(saved.origin or described, hub)
        start = start._replace(shape=shape, label=str(saved.path), tokenizer=tokenizer).with_shape_as_settings()
        return start.with_warning(f"A launch will write {saved.path} as a whole model into {folder.parent}.")
    if not folder.exists():
        try:
            with drafting(folder) as draft:
                for warning in write_model(saved, draft, merges=True, dtype=None):
                    start = start.with_warning(warning)
        except OSError as error:
            if not folder.exists():
                fix = f"Write it elsewhere with `gptlaunch export {run} --merge`, and name that folder."
                raise Refusal(f"Cannot write the model into {folder.parent}: {reason(error)}. {fix}") from None
    return _from_huggingface(start, str(folder), asked, hub, may_fetch_shape)


def _from_huggingface(start: Start, name: str, asked: Settings, hub: HubAccess, may_fetch_shape: bool) -> Start:
    from launcher.store.huggingface import model_folder

    if Path(name).is_file():
        raise Refusal(f"--init-from {name} is a file. Name the model's folder, or take only its shape with --model.")
    is_shape_given = all(option in asked for option in _SIZES)
    hub_for_shape = hub
    if may_fetch_shape and not is_shape_given:
        hub_for_shape = hub._replace(offline=False)
    try:
        model, config = model_folder.read_model(name, hub_for_shape)
        start = start._replace(shape=model.shape, label=name).with_shape_as_settings()
        start = start._replace(tokenizer=find_tokenizer(name, hub))
        if start.tokenizer is None:
            start = start.with_warning(f"{name} has no tokenizer.json. Check that --data and --tokenizer suit it.")
        files = model_folder.fetch_weights(name, hub)
        companions = find_files(name, COMPANIONS, hub)
    except NotDownloaded:
        if not (start.shape or is_shape_given):
            raise Refusal(
                f"The shape of --init-from {name} is not known: its config.json is not downloaded, and a dry run "
                f"contacts no host. Fetch it with `gptlaunch plan --init-from {name}`, or give the shape by a "
                f"--preset, or by {', '.join(map(flag, _SIZES))}, and any options of its --arch."
            ) from None
        start = start._replace(awaits_tokenizer=start.tokenizer is None)
        if not start.shape:
            start = start.with_warning(f"{name} is taken to be a {asked['arch']} model of the shape that you gave.")
        return start.with_warning(f"{name} is not fully downloaded, so its weights are not checked.")
    if unused := model_folder.check_weights(files, model):
        start = start.with_warning(f"{name} holds weights that its config has no place for: {name_some(unused)}.")
    identity = start.tokenizer.identity if start.tokenizer else None
    texts = {}
    for file, path in companions.items():
        try:
            texts[file] = read_companion(path)
        except Refusal as refusal:
            start = start.with_warning(f"{refusal} Training does not need it, and an export will lack it.")
    start = start._replace(base_model=BaseModel.of(name, config, identity, texts))
    return start.with_inputs(init_files=tuple(map(str, files)))
