"""Implements `gptlaunch prepare`."""

import contextlib
import shlex
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from launcher.cli.options.paths import LocalPath
from launcher.cli.options.queued import QueuedCommand
from launcher.cli.terminal import output
from launcher.job.values import PATH_OR_NAME
from launcher.problems import Failure, Refusal
from launcher.store.huggingface.hub import GPT2
from launcher.units import counted

if TYPE_CHECKING:
    from launcher.data.corpus import Corpus
    from launcher.runner.task import TaskFiles

_LINE_EVERY_S = 5


def _files(inputs: tuple[Path, ...], out: str, overwrite: bool, **_: object) -> "TaskFiles":
    from launcher.runner.task import TaskFiles

    if Path("-") in inputs:
        raise Refusal("A job has no standard input to read. Write the text to a file, and name that.")
    return TaskFiles([*map(str, inputs)], str(_free_prefix(out, overwrite)))


@click.command(cls=QueuedCommand, files=_files)
@click.argument("inputs", nargs=-1, required=True, type=LocalPath(allow_dash=True, path_type=Path))
@click.option("--out", required=True, metavar="PREFIX", type=LocalPath(), help="Writes PREFIX.bin and PREFIX.idx.")
@click.option(
    "--tokenizer",
    default=GPT2,
    show_default=True,
    type=LocalPath(),
    metavar="TEXT",
    help="bytes, a Hugging Face name, or a path.",
)
@click.option("--field", help="The key or column that holds the text.  [default: text]")
@click.option("--eot", metavar="TOKEN", help="The end-of-text token, in place of the tokenizer's own.")
@click.option("--special-tokens", is_flag=True, help="Read a spelling such as <|endoftext|> as that token.")
@click.option("--skip-bad", is_flag=True, help="Count and leave out records that cannot be read.")
@click.option("--unquoted", is_flag=True, help="In CSV and TSV, a quote is text like any other.")
@click.option("--overwrite", is_flag=True, help="Replace token files that exist at PREFIX.")
@output.json_option
def prepare(
    inputs: tuple[Path, ...],
    out: str,
    tokenizer: str,
    field: str | None,
    eot: str | None,
    special_tokens: bool,
    skip_bad: bool,
    unquoted: bool,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Turn text, JSON, CSV, Parquet and Arrow, compressed or not, into Megatron's token files.

    INPUTS are files, folders, patterns, or - for standard input. A text file is one document, and so is a record or
    a row. Each begins as the tokenizer begins a text, and ends with the end-of-text token.
    """
    from launcher.data.corpus import Corpus
    from launcher.data.names import part_named
    from launcher.data.prepare import NoText
    from launcher.data.prepare import prepare as write_token_files
    from launcher.data.tokenizer import load_tokenizer

    prefix = _free_prefix(out, overwrite)
    corpus = Corpus(inputs, field, skips_bad=skip_bad, unquoted=unquoted)
    loaded = load_tokenizer(PATH_OR_NAME.parse(tokenizer or GPT2), end_token=eot, takes_special_tokens=special_tokens)
    if special_tokens and loaded.is_bytes:
        raise Refusal("--tokenizer bytes has no special tokens to read. Leave --special-tokens out.")
    try:
        with _showing_progress(corpus) as on_batch:
            result = write_token_files(corpus.documents(), loaded, prefix, on_batch, corpus.described)
    except NoText as refusal:
        raise Refusal(*refusal.problems, *corpus.warnings()) from None
    except OSError as error:
        raise Failure(f"Cannot write {prefix}.bin: {error.strerror}. No token files were changed.") from None
    warnings = []
    if result.empty_documents:
        warnings.append(f"Left out {counted(result.empty_documents, 'empty document')}.")
    warnings += corpus.warnings()
    output.warn(*warnings)
    output.say(f"{counted(result.documents, 'document')}, {result.tokens:,} tokens ({loaded.name}) in {prefix}.bin")
    beginning = f"begins with {loaded.describe_beginning()} and " if loaded.begin_ids else ""
    output.say(f"Each document {beginning}ends with {loaded.describe_end()}.")
    if part_named(prefix.name) == "validation":
        use, option = "Validate", "--val-data"
    else:
        use, option = "Train", "--data"
    output.say(f"{use} on them with: gptlaunch run {option} {shlex.quote(str(prefix))}")
    details = {"prefix": str(prefix.absolute()), "tokenizer": loaded.name, "vocab": loaded.vocab}
    details |= {"begin_ids": loaded.begin_ids, "end_token": loaded.end_token, "end_id": loaded.end_id}
    details |= {"skipped": corpus.bad.count}
    output.result({**details, **result._asdict(), "warnings": warnings})


def _free_prefix(out: str, overwrite: bool) -> Path:
    from launcher.data.names import PREPARED_SUFFIXES
    from launcher.data.tokens.megatron import beside

    if not out or out.endswith("/") or Path(out).name in ("", ".."):
        raise Refusal(
            f"--out is a prefix for file names, not a folder. Use --out {shlex.quote(str(Path(out, 'tokens')))}."
        )
    prefix = Path(out.removesuffix(".bin").removesuffix(".idx")).expanduser()
    if any(folder.is_file() for folder in prefix.parents):
        raise Refusal(f"--out {out} lies inside a file. Name a prefix in a folder.")
    taken = [beside(prefix, suffix) for suffix in PREPARED_SUFFIXES if beside(prefix, suffix).exists()]
    if taken and not overwrite:
        raise Refusal(f"{taken[-1]} exists. Give another --out, or add --overwrite.")
    return prefix


@contextlib.contextmanager
def _showing_progress(corpus: "Corpus") -> Iterator[Callable[[int], None]]:
    if output.stream().isatty():
        from rich import progress

        columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
        with progress.Progress(*columns, "{task.description}", console=output.console()) as bar:
            task = bar.add_task("", total=corpus.total_bytes or None)
            yield lambda tokens: bar.update(task, completed=corpus.bytes_read, description=f"{tokens:,} tokens")
        return
    shown_at = time.monotonic()

    def show_line(tokens: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _LINE_EVERY_S:
            shown_at = time.monotonic()
            total = f" of {corpus.total_bytes / 1e6:,.0f}" if corpus.total_bytes else ""
            output.say(f"read {corpus.bytes_read / 1e6:,.0f}{total} MB, {tokens:,} tokens")

    yield show_line
