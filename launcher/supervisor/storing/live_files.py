"""Repeats on one disk the changes that a live run makes to its files on another."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from launcher.store.bucket.records import DATA, FOLDERS, METRICS, TRAININGS, files_below
from launcher.store.code.packages import PACKAGES
from launcher.store.files import write_whole
from launcher.store.objects import is_inner_name
from launcher.store.scripts.notes import SCRIPT_NOTES
from launcher.wire import BLOCK_BYTES

FROM_SUPERVISOR = (".control/stop", ".control/stacks", ".control/peers/0")
_RECORDS = (METRICS, SCRIPT_NOTES, PACKAGES, TRAININGS)
_FOLDERS = [folder for folder in FOLDERS if folder != DATA]
# Each comes after those that it speaks of: an exit record points into a log, and an event into the metrics.
_MESSAGES = [
    re.compile(rf"\.control/{pattern}")
    for pattern in (
        r"(reports|events)\.jsonl",
        r"heartbeat|\.control/(heeds-warning|reports-copied|stack-\d+\.json)",
        r"exit-\d+\.json",
        r"peers/[1-9]\d*",
    )
]
# Several attempts, or several nodes, add to these.
_ADDED_TO = re.compile(r"logs/.*\.log|\.control/events\.jsonl")
_EXIT_RECORD = re.compile(r"\.control/exit-(\d+)\.json")
_TAIL_BYTES = 2**13
AT_END = -1


class Change(NamedTuple):
    """Holds the bytes that a file has from `offset` to its end."""

    name: str
    offset: int
    content: bytes


def _place_in_order(name: str) -> int | None:
    if is_inner_name(name) and (name in _RECORDS or name.partition("/")[0] in _FOLDERS):
        return 0
    return next((place for place, pattern in enumerate(_MESSAGES, 1) if pattern.fullmatch(name)), None)


def is_from_node(name: str) -> bool:
    return _place_in_order(name) is not None


def names_on_node(run: Path) -> list[str]:
    messages = [name for name in files_below(run, ".control") if is_from_node(name)]
    names = [*_RECORDS, *(name for folder in _FOLDERS for name in files_below(run, folder)), *messages]
    return sorted(names, key=lambda name: _place_in_order(name) or 0)


class _Sent(NamedTuple):
    stamp: tuple[int, int, int]
    size: int
    tail: bytes


class Watcher:
    def __init__(self, run: Path) -> None:
        self._run = run
        self._sent: dict[str, _Sent] = {}

    def changes(self, names: list[str]) -> Iterator[Change]:
        # The files are looked at last first, so that none is further on than those that it speaks of.
        stamps = {name: self._stamp(name) for name in reversed(names)}
        for name in names:
            stamp, before = stamps[name], self._sent.get(name)
            if stamp and (before is None or stamp != before.stamp):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    read = self._additions if _ADDED_TO.fullmatch(name) else self._rewriting
                    yield from read(name, stamp, before or _Sent((0, 0, 0), 0, b""))

    def _stamp(self, name: str) -> tuple[int, int, int] | None:
        try:
            facts = (self._run / name).stat()
        except OSError:
            return None
        return facts.st_ino, facts.st_size, facts.st_mtime_ns

    def _additions(self, name: str, stamp: tuple[int, int, int], before: _Sent) -> Iterator[Change]:
        size = before.size
        with (self._run / name).open("rb") as file:
            file.seek(size)
            while size < stamp[1] and (block := file.read(min(BLOCK_BYTES, stamp[1] - size))):
                if name.endswith(".jsonl"):
                    # Lines from several nodes must not be mixed.
                    block += b"" if block.endswith(b"\n") else file.readline()
                size += len(block)
                yield Change(name, AT_END, block)
        self._sent[name] = _Sent(stamp, size, b"")

    def _rewriting(self, name: str, stamp: tuple[int, int, int], before: _Sent) -> Iterator[Change]:
        """Yield a file from where it differs. Metrics and reports grow, but have their ends rewritten too."""
        with (self._run / name).open("rb") as file:
            start = 0
            if stamp[0] == before.stamp[0] and before.size > len(before.tail):
                file.seek(before.size - len(before.tail))
                pairs = zip(before.tail, now := file.read(len(before.tail)), strict=False)
                common = next((place for place, (old, new) in enumerate(pairs) if old != new), len(now))
                start = before.size - len(before.tail) + common if 2 * common > len(before.tail) else 0
            file.seek(start)
            yield Change(name, start, file.read(BLOCK_BYTES))
            while block := file.read(BLOCK_BYTES):
                yield Change(name, file.tell() - len(block), block)
            size = file.tell()
            file.seek(max(0, size - _TAIL_BYTES))
            self._sent[name] = _Sent(stamp, size, file.read(min(size, _TAIL_BYTES)))


def apply(run: Path, change: Change, log_sizes: Mapping[str, int]) -> None:
    """Write a change. `log_sizes` has the size of each log here when the attempt began, and a node's was empty."""
    path, content = run / change.name, change.content
    if found := _EXIT_RECORD.fullmatch(change.name):
        content = json.dumps(json.loads(content) | {"log_offset": log_sizes.get(f"rank-{found[1]}.log", 0)}).encode()
    # On a full disk the run goes on without the news.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if change.offset == 0:
            write_whole(path, content, durably=False, is_private=bool(found) or path.name == "reports.jsonl")
            return
        with path.open("ab" if change.offset == AT_END else "r+b") as file:
            if change.offset != AT_END:
                file.seek(change.offset)
            file.write(content)
            if change.offset != AT_END:
                file.truncate()
