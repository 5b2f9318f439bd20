"""Opens the RUN_OR_MODEL that `eval` and `generate` take."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from launcher.job.values import PATH, PATH_OR_NAME, STORE_URL, is_url
from launcher.problems import Failure, Refusal

if TYPE_CHECKING:
    from launcher.data.tokenizer import Tokenizer
    from launcher.worker.inference import LoadedModel

source_argument = click.argument("source", metavar="RUN_OR_MODEL")
device_option = click.option(
    "--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto", help="auto takes a GPU if there is one."
)


class TrainedModel(NamedTuple):
    # A folder or a name that transformers loads.
    location: str
    label: str
    tokenizer: "Tokenizer | None"
    # The sequence length that a run was trained with.
    seq: int | None = None
    warnings: tuple[str, ...] = ()

    def load(self, device: str) -> "LoadedModel":
        from launcher.worker.inference import LoadedModel

        return LoadedModel(self.location, self.label, device)


@contextlib.contextmanager
def opened(source: str) -> Iterator[TrainedModel]:
    """Yield the model that `source` names.

    A run's newest checkpoint is exported to a temporary folder, so that what is tried is what `export` gives.
    """
    from launcher.store.bucket.reading import at_hand

    if is_url(source):
        source = STORE_URL.parse_flag("RUN_OR_MODEL", source)
    with at_hand(source) as (path, warnings), _opened_here(path) as model:
        yield model._replace(warnings=(*warnings, *model.warnings))


@contextlib.contextmanager
def _opened_here(source: str) -> Iterator[TrainedModel]:
    from launcher.data.tokenizer import find_tokenizer
    from launcher.store.checkpoints.search import is_run_or_checkpoint, model_of_script

    if find_spec("transformers") is None:
        raise Refusal("This command needs transformers. Install it with `pip install 'transformers>=4.56'`.")
    try:
        kind = PATH if os.path.exists(source) else PATH_OR_NAME
        name = kind.parse(source)
    except ValueError as wanted:
        raise Refusal(f"RUN_OR_MODEL must be {wanted}.") from None
    if Path(name).is_file():
        raise Refusal(f"{name} is a file. Name a run, a checkpoint or a Hugging Face model's folder.")
    if saved := model_of_script(Path(name)):
        from launcher.worker.conversion import write_model

        with tempfile.TemporaryDirectory(prefix="gptlaunch-") as scratch:
            warnings = write_model(saved, Path(scratch), merges=False, dtype=None, links=True)
            yield TrainedModel(scratch, str(saved.path), find_tokenizer(scratch), warnings=(*saved.warnings, *warnings))
    elif is_run_or_checkpoint(name):
        with tempfile.TemporaryDirectory(prefix="gptlaunch-") as scratch:
            yield _exported(Path(name), Path(scratch, "model"))
    else:
        yield TrainedModel(name, name, find_tokenizer(name))


def _exported(run: Path, out: Path) -> TrainedModel:
    from launcher.data.tokenizer import saved_tokenizer
    from launcher.results.export import export
    from launcher.store.checkpoints.search import best_checkpoint
    from launcher.store.files import reason

    with best_checkpoint(run, thorough=True) as (checkpoint, warnings):
        checkpoint.refuse_if_mislabelled()
        tokenizer = saved_tokenizer(checkpoint.tokenizer)
        try:
            export(checkpoint, tokenizer, out, on_tensor=lambda: None)
        except OSError as error:
            raise Failure(f"Cannot write the model to {out}: {reason(error)}. TMPDIR names another place.") from None
    return TrainedModel(str(out), str(checkpoint.path), tokenizer, checkpoint.job.seq, tuple(warnings))
