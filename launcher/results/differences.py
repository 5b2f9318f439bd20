"""Finds what differs between two runs: their settings, their code, their packages and their data."""

import difflib
import time
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.job.secrets import masked
from launcher.results.settings import shown_settings
from launcher.store.code.packages import noted_packages
from launcher.store.code.saved import CODE, SavedCode
from launcher.store.run.folder import RunFolder

# By a name, each of these has both runs' values. None stands for one that a run lacks.
Differences = dict[str, list[Any]]


def differences(one: RunFolder, other: RunFolder) -> dict[str, Differences | None]:
    """Return the differences of each kind, or None where only one of the runs has a record of that kind."""
    found: dict[str, Differences | None] = {}
    for kind, read in {"settings": shown_settings, "code": _code, "packages": _packages, "data": _data}.items():
        first, second = read(one), read(other)
        found[kind] = None if (first is None) != (second is None) else _differing(first or {}, second or {})
    return found


def _differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> Differences:
    names = dict.fromkeys((*one, *other))
    return {name: [one.get(name), other.get(name)] for name in names if one.get(name) != other.get(name)}


def _code(run: RunFolder) -> dict[str, str] | None:
    code = SavedCode.of(run.path)
    return code.document["links"] | {name: file[2] for name, file in code.files.items()} if code else None


def _packages(run: RunFolder) -> dict[str, str] | None:
    return noted_packages(run.path)


def _data(run: RunFolder) -> dict[str, str]:
    """Return the built-in trainer's sources by their content, and a script's files by their size and time."""
    found = {stream.label: f"content {stream.identity}" for stream in run.read_job().inputs.data}
    code = SavedCode.of(run.path)
    for path, stamp in code.watched.items() if code else ():
        if stamp:
            changed_at = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(stamp[1] // 10**9))
            found[path] = f"{stamp[0]:,} bytes, changed {changed_at}.{stamp[1] % 10**9 // 10**6:03} UTC"
    return found


def changed_lines(name: str, one: RunFolder, other: RunFolder) -> Iterator[str]:
    """Yield a file's changes between the runs' copies, as a unified diff."""
    paths = [run.path / CODE / name for run in (one, other)]
    contents = [path.read_bytes() if path.is_file() and not path.is_symlink() else b"" for path in paths]
    if any(b"\0" in content for content in contents) or contents[0] == contents[1]:
        yield f"{name} differs"
        return
    before, after = (content.decode(errors="replace").splitlines() for content in contents)
    yield from map(masked, difflib.unified_diff(before, after, str(paths[0]), str(paths[1]), lineterm=""))
