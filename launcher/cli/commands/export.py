"""Implements `gptlaunch export`."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from launcher.cli.options.paths import LocalPath, PathOrUrl
from launcher.cli.options.queued import QueuedCommand
from launcher.cli.terminal import output
from launcher.job.values import PATH_OR_NAME
from launcher.problems import Failure, Refusal
from launcher.store.files import reason
from launcher.store.huggingface.drafts import is_free

if TYPE_CHECKING:
    from launcher.runner.task import TaskFiles
    from launcher.store.checkpoints.reader import Checkpoint
    from launcher.store.scripts.result import SavedModel


def _require_free(out: Path) -> None:
    if not is_free(out):
        raise Refusal(f"--out {out} exists, and nothing is ever overwritten. Name a new or an empty folder.")


def _files(source: str, out: Path, **_: object) -> "TaskFiles":
    from launcher.runner.task import TaskFiles

    _require_free(out)
    return TaskFiles([str(source)], str(out))


@click.command(cls=QueuedCommand, files=_files)
@click.argument("source", metavar="RUN_OR_CHECKPOINT", type=PathOrUrl())
@click.option("--out", required=True, metavar="DIR", type=LocalPath(path_type=Path), help="A new or empty folder.")
@click.option(
    "--tokenizer", metavar="NAME|PATH", type=LocalPath(), help="For a run on token files that did not name theirs."
)
@click.option(
    "--dtype", type=click.Choice(["fp32", "bf16", "fp16"]), help="The weights' type. [fp32, or a script's own]"
)
@click.option("--merge", is_flag=True, help="Fold a script's adapter into its base model.")
@output.json_option
def export(source: str, out: Path, tokenizer: str | None, dtype: str | None, merge: bool, as_json: bool) -> None:
    """Write a run's newest checkpoint, or the model that its script saved, as a Hugging Face model folder."""
    from launcher.store.bucket.reading import at_hand

    _require_free(out)
    with at_hand(source, scratch=out.absolute().parent) as (path, warnings):
        output.warn(*warnings)
        _export_from(Path(path).absolute(), out, tokenizer, dtype, merge)


def _export_from(source: Path, out: Path, tokenizer: str | None, dtype: str | None, merge: bool) -> None:
    from launcher.store.checkpoints.search import best_checkpoint, model_of_script
    from launcher.store.scripts.result import SavedModel, has_weights

    saved = SavedModel(source) if has_weights(source) else model_of_script(source)
    if merge and not (saved and saved.is_adapter):
        raise Refusal(f"--merge folds an adapter into its base model, and {source} has no adapter. Leave it out.")
    if saved and tokenizer:
        raise Refusal("A script's model keeps the tokenizer that it was trained with. Leave --tokenizer out.")
    if saved:
        _export_saved(saved, out, dtype, merge)
        return
    with best_checkpoint(source, thorough=True) as (checkpoint, warnings):
        _export(checkpoint, out, tokenizer, dtype or "fp32", warnings)


def _export_saved(saved: "SavedModel", out: Path, dtype: str | None, merges: bool) -> None:
    from launcher.store.huggingface.drafts import drafting
    from launcher.worker.conversion import write_model

    try:
        with drafting(out.resolve()) as draft:
            warnings = [*saved.warnings, *write_model(saved, draft, merges=merges, dtype=dtype)]
    except OSError as error:
        raise Failure(f"Cannot export {saved.path} to {out}: {reason(error)}.") from None
    output.warn(*warnings)
    if saved.is_adapter and not merges:
        output.say(f"Wrote the adapter of {saved.path} to {out}. Add --merge to fold it into its base model.")
    else:
        output.say(f"Wrote the model of {saved.path} to {out}.")
    details = {"out": str(out.absolute()), "checkpoint": str(saved.path), "step": saved.step, "dtype": dtype}
    output.result({**details, "parameters": None, "warnings": warnings})


def _export(checkpoint: "Checkpoint", out: Path, tokenizer: str | None, dtype: str, warnings: list[str]) -> None:
    from launcher.data.tokenizer import load_tokenizer, saved_tokenizer
    from launcher.results.export import export as write_model
    from launcher.results.export_files import advise_on_export

    checkpoint.refuse_if_mislabelled()
    own = saved_tokenizer(checkpoint.tokenizer)
    chosen = load_tokenizer(PATH_OR_NAME.parse(tokenizer)) if tokenizer else own
    if chosen is None:
        warnings.append("The run's token files did not name their tokenizer, so none is exported. Give --tokenizer.")
    elif own and chosen.identity != own.identity:
        raise Refusal(f"The run was trained with the tokenizer {own.name}, not {chosen.name}. Leave --tokenizer out.")
    warnings += advise_on_export(checkpoint, chosen)
    output.warn(*warnings)
    try:
        with _showing_progress(len(checkpoint.job.model_spec.huggingface_tensors)) as on_tensor:
            write_model(checkpoint, chosen, out.resolve(), on_tensor, dtype)
    except OSError as error:
        raise Failure(f"Cannot export {checkpoint.path} to {out}: {reason(error)}.") from None
    job = checkpoint.job
    output.say(
        f"Wrote step {checkpoint.step} ({job.model_spec.parameters:,} parameters) to {out}, and read it back equal."
    )
    details = {"out": str(out.absolute()), "checkpoint": str(checkpoint.path), "step": checkpoint.step, "dtype": dtype}
    output.result({**details, "parameters": job.model_spec.parameters, "warnings": warnings})


@contextlib.contextmanager
def _showing_progress(tensors: int) -> Iterator[Callable[[], None]]:
    from rich.progress import Progress

    with Progress(console=output.console(), transient=True, disable=not output.stream().isatty()) as bar:
        task = bar.add_task("exporting", total=tensors)
        yield lambda: bar.advance(task)
