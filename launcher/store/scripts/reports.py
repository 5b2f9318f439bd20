"""Reads what a script appends to `$GPTLAUNCH_METRICS`, which is one JSON object on each line."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..files import afresh, parse_json_line

LONGEST_LINE = 2**14
# Whole numbers past this do not survive JSON readers that use doubles.
_LARGEST_WHOLE = 2**53


class SavedCheckpoint(NamedTuple):
    step: int
    path: str
    # Only the reports of 0.3 have this, and a killed launch may have left some.
    training: int = 0


class Report(NamedTuple):
    # A step and its numbers.
    record: dict[str, Any] | None = None
    checkpoint: SavedCheckpoint | None = None
    settings: dict[str, Any] | None = None
    warning: str | None = None
    # Keys that were left out.
    not_numbers: tuple[str, ...] = ()
    # Why the whole line was skipped.
    fault: str | None = None
    line: str = ""
    # We write these two ourselves. One is the script's working folder from here on. The other marks what the
    # callback of a trainer has already checked or sealed.
    workdir: str | None = None
    is_followed: bool = False
    # Our own lines also say how long a validation or a save took, where a model was saved, and which it began as.
    spent: tuple[str, float] | None = None
    result: str | None = None
    origin: str | None = None


class ReportReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.offset = 0
        self._is_inside_long_line = False

    def read_on(self, is_final: bool = False) -> Iterator[Report]:
        """Yield the reports on the new lines. An unfinished line waits for its end, unless the script has ended."""
        with contextlib.suppress(FileNotFoundError), afresh(self._path).open("rb") as file:
            size = self._path.stat().st_size
            # A script that opens the file with "w" has emptied it.
            if size < self.offset:
                self.offset = 0
            file.seek(self.offset)
            while self.offset < size and (line := file.readline(LONGEST_LINE + 1)):
                is_whole = line.endswith(b"\n")
                is_too_long = len(line) > LONGEST_LINE
                if not (is_whole or is_too_long or is_final):
                    return
                self.offset += len(line)
                if self._is_inside_long_line:
                    self._is_inside_long_line = not is_whole
                elif is_too_long:
                    self._is_inside_long_line = not is_whole
                    yield Report(fault=f"is longer than {LONGEST_LINE:,} bytes")
                elif not line.isspace():
                    yield _parse(line)


def _parse(line: bytes) -> Report:
    fields = parse_json_line(line)
    if fields is None:
        return Report(fault="is not one JSON object", line=_text(line))
    if workdir := _take(fields, "$workdir", str):
        return Report(workdir=workdir)
    match fields.get("$spent"):
        case ["validating" | "saving" as part, float(seconds)] if 0 <= seconds < math.inf:
            return Report(spent=(part, seconds))
    if result := _take(fields, "$result", str):
        return Report(result=result)
    if origin := _take(fields, "$origin", str):
        return Report(origin=origin)
    is_followed = fields.pop("$followed", None) is True
    settings = _take(fields, "settings", dict)
    if settings is not None:
        settings = {name: value for name, value in settings.items() if name.isprintable() and _is_plain(value)}
    warning = _take(fields, "warning", str)
    if not fields and (settings is not None or warning):
        return Report(settings=settings, warning=warning, is_followed=is_followed)

    step = fields.pop("step", None)
    if not _is_count(step):
        return Report(fault='has no "step" that is a whole number of 0 or more', line=_text(line))
    checkpoint = None
    if path := _take(fields, "checkpoint", str):
        if not path.isprintable():
            return Report(fault="names a checkpoint whose path has control characters", line=_text(line))
        training = fields.pop("training") if _is_count(fields.get("training")) else 0
        checkpoint = SavedCheckpoint(int(step), path, int(training))
    numbers = {name: value for name, value in fields.items() if name.isprintable() and _is_metric(value)}
    record = {"step": int(step), **numbers} if numbers else None
    left_out = tuple(name for name in fields if name not in numbers)
    return Report(record, checkpoint, settings, warning, left_out, is_followed=is_followed)


def _text(line: bytes) -> str:
    return line.decode(errors="replace").strip()


def _take(fields: dict[str, Any], name: str, kind: type) -> Any:
    return fields.pop(name) if isinstance(fields.get(name), kind) else None


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= _LARGEST_WHOLE and value == int(value)


def _is_metric(value: Any) -> bool:
    """Return whether a value counts as a number. null does: strict JSON writers use it for one that is not finite."""
    if type(value) is int:
        return abs(value) < 2**63
    return value is None or type(value) is float


def _is_plain(value: Any) -> bool:
    if isinstance(value, str):
        return value.isprintable()
    return isinstance(value, int | float) and abs(value) <= _LARGEST_WHOLE
