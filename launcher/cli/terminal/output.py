"""Writes to the terminal. With --json, standard output holds one object and all else goes to standard error."""

import contextlib
import json
import os
import re
import select
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TextIO

import click

from launcher import withheld

if TYPE_CHECKING:
    from rich.console import Console

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FIGURE = re.compile(r"-?|[+-]?[\d,.e+-]+(/[\d,]+| ?[%\w/]{0,5})")
_BAR_WIDTH = 40
_LABELS = {
    "tensor": "tensor messages",
    "context": "context messages",
    "expert": "expert messages",
    "data": "data messages",
    "pipeline": "pipeline messages",
    "gathered": "gathered layers",
    "allocator": "allocator cache",
}
_as_json = _is_aside = _has_lost_reader = _forgoes_bars = False
_warnings: list[str] = []
_added: dict[str, Any] = {}

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")


def reset(*, as_json: bool) -> None:
    global _as_json, _has_lost_reader
    _as_json, _has_lost_reader = as_json, False
    _warnings.clear()
    _added.clear()
    withheld.forget_all()


def forgo_bars() -> None:
    """Draw no progress bar, since this process is going to leave the terminal."""
    global _forgoes_bars
    _forgoes_bars = True


def draws_bars() -> bool:
    return stream().isatty() and not _forgoes_bars


def warnings_so_far() -> list[str]:
    return list(_warnings)


def printable(text: str) -> str:
    """Mask secrets, and escape control characters so that a user's text cannot steer the terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], withheld.printed(text))


def stream() -> TextIO:
    return sys.stderr if _as_json or _is_aside else sys.stdout


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Send progress to standard error, so that standard output holds only the command's result."""
    global _is_aside
    _is_aside = True
    try:
        yield
    finally:
        _is_aside = False


def _write(text: str, file: TextIO) -> None:
    global _has_lost_reader
    try:
        click.echo(text, file, color=False if os.environ.get("NO_COLOR") else None)
    except OSError:
        _has_lost_reader |= file is sys.stdout
        # A closed pipe or terminal must not end a run, nor fail again at exit.
        with contextlib.suppress(OSError, ValueError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def reader_has_left() -> bool:
    """Return whether the reader of standard output has gone, as `head` does.

    Polling a pipe shows this even while nothing is written to it.
    """
    with contextlib.suppress(OSError, ValueError):
        watch = select.poll()
        watch.register(sys.stdout, 0)
        return _has_lost_reader or bool(watch.poll(0))
    return _has_lost_reader


def say(text: str = "", *, bold: bool = False) -> None:
    text = printable(text)
    if bold:
        text = click.style(text, bold=True)
    _write(text, stream())


def pass_on(line: str, *, is_error: bool) -> None:
    """Print a line of another gptlaunch's standard output or standard error."""
    _write(printable(line), sys.stderr if is_error else sys.stdout)


def say_log(text: str) -> None:
    """Print another program's output without its colours. Each redraw of a progress bar gets a line of its own."""
    for line in without_colours(text).splitlines():
        say(line)


def as_last_drawn(line: str) -> str:
    """Return what stays on a terminal of a line that is redrawn with carriage returns."""
    return without_colours(line.rstrip("\r\n").rpartition("\r")[2])


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)


def warn(*warnings: str) -> None:
    _warnings.extend(warnings)
    for warning in warnings:
        _write(f"{click.style('warning:', fg='yellow')} {printable(warning)}", sys.stderr)


def error(text: str) -> None:
    _write(f"{click.style('error:', fg='red', bold=True)} {printable(text)}", sys.stderr)


def ending(text: str) -> None:
    """Print why a run has ended early. A stop that was asked for is not shown as an error."""
    from launcher.store.run.status import is_plain_stop

    if is_plain_stop(text):
        _write(text, sys.stderr)
    else:
        error(text)


def result(document: dict[str, Any]) -> None:
    """Print the command's one JSON object, if --json was given."""
    if _as_json:
        whole = document | _added
        if "warnings" in _added:
            whole["warnings"] = [*_added["warnings"], *document.get("warnings", ())]
        _write(json.dumps(_without_secrets(whole), indent=2, allow_nan=False), sys.stdout)


def add_to_result(keys: Mapping[str, Any]) -> None:
    _added.update(keys)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_without_secrets(inner) for inner in value]
    return withheld.printed(value) if isinstance(value, str) else value


def fail(text: str) -> None:
    error(text)
    result({"errors": [text]})


def refuse(problems: Sequence[str]) -> None:
    if len(problems) == 1:
        error(problems[0])
    else:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        error(f"{len(problems)} problems; nothing was started.{listed}")
    result({"errors": list(problems)})


def console() -> "Console":
    from rich.console import Console

    return Console(file=stream(), markup=False, highlight=False, emoji=False)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table, with columns of numbers aligned to the right."""
    columns = list(zip(header, *rows, strict=True))
    widths = [max(map(len, column)) for column in columns]
    numeric = [all(_FIGURE.fullmatch(cell) for cell in column[1:]) for column in columns]
    for number, row in enumerate((header, *rows)):
        cells = []
        for cell, width, is_numeric in zip(row, widths, numeric, strict=True):
            cells.append(cell.rjust(width) if is_numeric else cell.ljust(width))
        say("  ".join(cells).rstrip(), bold=number == 0)


def bars(title: str, parts: Mapping[str, float], full: float, show: Callable[[float], str]) -> None:
    say(f"\n{title}", bold=True)
    block = "█" if "utf" in (stream().encoding or "utf").lower() else "#"
    for name, value in parts.items():
        if value > full / 2000:
            bar = block * max(1, round(_BAR_WIDTH * value / full))
            say(f"  {_LABELS.get(name, name.replace('_', ' ')):18}{show(value):>12}  {bar}")
