"""Implements `gptlaunch eval`."""

import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from launcher.cli.options.queued import QueuedCommand
from launcher.cli.options.trained_model import device_option, opened, source_argument
from launcher.cli.terminal import output
from launcher.job.values import SOURCES, TOKEN_TYPES, split_weight
from launcher.problems import Failure, Refusal

if TYPE_CHECKING:
    from launcher.runner.task import TaskFiles

_USUAL_SEQ = 1024
# Beyond this loss, the perplexity is too large for a float.
_LARGEST_LOSS = 700


def _files(source: str, data: tuple[str, ...], device: str, **_: object) -> "TaskFiles":
    from launcher.runner.task import TaskFiles

    # Any other source may be a name on the hub.
    models = [source] if source.startswith(("/", ".")) else []
    return TaskFiles([*models, *(split_weight(path)[0] for path in data)], device=device)


@click.command(cls=QueuedCommand, files=_files)
@source_argument
@click.option("--data", required=True, multiple=True, metavar="PATH", help="Token files or a text file. Repeatable.")
@click.option("--token-dtype", type=click.Choice(TOKEN_TYPES), help="The type of token files that do not state it.")
@click.option("--seq", "-q", type=click.IntRange(1), metavar="N", help="Tokens per sequence. [a run's own, else 1024]")
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="Stop after so many tokens. [all]")
@device_option
@output.json_option
def eval(
    source: str,
    data: tuple[str, ...],
    token_dtype: str | None,
    seq: int | None,
    max_tokens: int | None,
    device: str,
    as_json: bool,
) -> None:
    """Measure the loss and perplexity of a run's newest checkpoint, or of a Hugging Face model, on all of --data."""
    from rich.progress import track

    from launcher.data.reading_through import WholeData

    try:
        values = SOURCES.parse(data)
    except ValueError as wanted:
        raise Refusal(f"--data must be {wanted}.") from None
    with opened(source) as trained, tempfile.TemporaryDirectory(prefix="gptlaunch-") as scratch:
        output.warn(*trained.warnings)
        whole = WholeData(values, trained.tokenizer, Path(scratch), token_dtype)
        output.warn(*whole.warnings)
        model = trained.load(device)
        seq = seq or trained.seq or min(_USUAL_SEQ, model.positions or _USUAL_SEQ)
        if model.positions and seq > model.positions:
            raise Refusal(f"--seq {seq} is longer than the model's positions. Use --seq {model.positions}.")
        tokens = min(whole.targets, max_tokens or whole.targets)
        windows = track(
            whole.windows(seq, tokens, model.vocab),
            "evaluating",
            total=math.ceil(tokens / seq),
            console=output.console(),
            transient=True,
            disable=not output.stream().isatty(),
        )
        loss = model.total_loss(windows) / tokens
    if not loss < _LARGEST_LOSS:
        raise Failure(f"The loss of {trained.label} is {loss:g}, so its weights have diverged or are damaged.")
    perplexity = math.exp(loss)
    output.say(f"loss {loss:.4f}, perplexity {perplexity:,.2f}, over {tokens:,} tokens in sequences of {seq}")
    details = {"seq": seq, "model": trained.label, "warnings": [*trained.warnings, *whole.warnings]}
    output.result({"loss": loss, "perplexity": perplexity, "tokens": tokens, **details})
