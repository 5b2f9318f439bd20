"""`--init-from`: finds the weights that a new job starts with, and takes the model's shape from them."""

from pathlib import Path

from launcher.data.tokenizer import find_tokenizer
from launcher.job.settings import Settings
from launcher.launch.start import Start
from launcher.models import FAMILIES
from launcher.problems import Refusal, flag
from launcher.store.checkpoint_search import checkpoints_under
from launcher.store.hub import HubAccess, NotDownloaded
from launcher.store.run_folder import RunFolder


def with_first_weights(start: Start, asked: Settings, hub: HubAccess, *, may_fetch_shape: bool) -> Start:
    """`may_fetch_shape` allows a model's config.json to be downloaded even if the hub is otherwise offline."""
    saved = Settings(start.sources)
    name = asked["init_from"] or saved["init_from"]
    takes_weights = asked.program.uses_our_checkpoints and saved.program.uses_our_checkpoints
    if start.resumes or not (name and takes_weights):
        return start
    start = start.with_inputs(init_checkpoint=None, init_files=())
    if name.startswith("/") and (RunFolder(name).holds_run() or checkpoints_under(Path(name))):
        return _from_checkpoint(start, Path(name))
    return _from_huggingface(start, name, asked, hub, may_fetch_shape)


def _from_checkpoint(start: Start, path: Path) -> Start:
    start = start.resuming(path)
    checkpoint = start.resumes
    assert checkpoint
    if checkpoint.has_mislabelled_weights:
        raise Refusal(checkpoint.describe_mislabelling())
    # Only its weights are taken, and the job begins at step 1.
    start = start._replace(resumes=None)
    return start.with_inputs(init_checkpoint=str(checkpoint.path)).with_shape_as_settings()


def _from_huggingface(start: Start, name: str, asked: Settings, hub: HubAccess, may_fetch_shape: bool) -> Start:
    from launcher.store import huggingface

    shape_options = FAMILIES[asked.as_job().arch].options
    is_shape_given = all(option in asked for option in shape_options)
    hub_for_shape = hub
    if may_fetch_shape and not is_shape_given:
        hub_for_shape = hub._replace(offline=False)
    try:
        model = huggingface.read_model(name, hub_for_shape)
        start = start._replace(shape=model.shape, label=name).with_shape_as_settings()
        start = start._replace(tokenizer=find_tokenizer(name, hub))
        if start.tokenizer is None:
            start = start.with_warning(f"{name} has no tokenizer.json. Check that --data and --tokenizer suit it.")
        files = huggingface.fetch_weights(name, hub)
    except NotDownloaded:
        if not (start.shape or is_shape_given):
            raise Refusal(
                f"The shape of --init-from {name} is not known: its config.json is not downloaded, and a dry run "
                f"contacts no host. Fetch it with `gptlaunch plan --init-from {name}`, or give the shape by a "
                f"--preset or by {', '.join(map(flag, shape_options))}."
            ) from None
        start = start._replace(awaits_tokenizer=start.tokenizer is None)
        return start.with_warning(f"{name} is not fully downloaded, so its weights are not checked.")
    huggingface.check_weights(files, model)
    return start.with_inputs(init_files=tuple(map(str, files)))
