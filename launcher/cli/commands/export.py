"""Implements `gptlaunch export`."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from launcher.cli.options.paths import LocalPath
from launcher.cli.terminal import output
from launcher.job.values import PATH_OR_NAME
from launcher.problems import Failure, Refusal
from launcher.store.files import reason

if TYPE_CHECKING:
    from launcher.store.checkpoints.reader import Checkpoint


@click.command()
@click.argument("source", metavar="RUN_OR_CHECKPOINT", type=LocalPath(path_type=Path))
@click.option("--out", required=True, metavar="DIR", type=LocalPath(path_type=Path), help="A new or empty folder.")
@click.option(
    "--tokenizer", metavar="NAME|PATH", type=LocalPath(), help="For a run on token files that did not name theirs."
)
@click.option(
    "--dtype", type=click.Choice(["fp32", "bf16", "fp16"]), default="fp32", show_default=True, help="The weights' type."
)
@output.json_option
def export(source: Path, out: Path, tokenizer: str | None, dtype: str, as_json: bool) -> None:
    """Write a run's newest checkpoint as a folder that Hugging Face's AutoModelForCausalLM loads."""
    from launcher.results.export import is_free
    from launcher.store.checkpoints.search import best_checkpoint

    if not is_free(out):
        raise Refusal(f"--out {out} exists, and nothing is ever overwritten. Name a new or an empty folder.")
    with best_checkpoint(source.absolute(), thorough=True) as (checkpoint, warnings):
        _export(checkpoint, out, tokenizer, dtype, warnings)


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
