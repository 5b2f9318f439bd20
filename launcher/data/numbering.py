"""Notices the shards that are missing among numbered files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from launcher.data.names import part_named
from launcher.problems import Refusal

_OF_TOTAL = re.compile(r"(.*?)(\d{1,9})[-_.]?of[-_.]?(\d{1,9})\D.*", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(.*?)(\d{2,9})(\D*)")


def require_all_shards(files: Iterable[Path]) -> None:
    """Refuse a folder whose files say that there are more of them."""
    for gap in _short_of_total(files):
        raise Refusal(f"{gap} Copy or download the rest. To take only these, name them by a pattern.")


def describe_gaps(files: Iterable[Path]) -> Iterator[str]:
    """Yield warnings about files that the user has picked, or whose names only hint at a mistake."""
    files = list(files)
    gaps = [*_short_of_total(files), *_with_number_skipped(files)]
    yield from gaps[:1]
    yield from _two_versions(files)


def _two_versions(files: Iterable[Path]) -> Iterator[str]:
    versions: dict[tuple[Path, str], tuple[Path, object]] = {}
    for file in files:
        counted = _OF_TOTAL.fullmatch(file.name)
        stem, version = (counted[1], counted[3]) if counted else os.path.splitext(file.name)
        first, its_version = versions.setdefault((file.parent, stem), (file, version))
        if its_version != version and part_named(file.name):
            yield f"{first} and {file.name} may be two versions of one dataset. Both are read."
            return


def _short_of_total(files: Iterable[Path]) -> Iterator[str]:
    series = defaultdict(list)
    for file in files:
        if found := _OF_TOTAL.fullmatch(file.name):
            series[file.parent, found[1], int(found[3])].append(file)
    for (_, _, total), members in series.items():
        if len(members) < total:
            yield f"{members[0]} is one of {total:,} shards, and only {len(members):,} of them are read."


def _with_number_skipped(files: Iterable[Path]) -> Iterator[str]:
    series: dict[tuple[object, ...], dict[int, Path]] = defaultdict(dict)
    for file in files:
        found = _LAST_NUMBER.fullmatch(file.name)
        if found and not _OF_TOTAL.fullmatch(file.name):
            series[file.parent, found[1], len(found[2]), found[3]][int(found[2])] = file
    for numbered in series.values():
        # Years and sizes do not count from the start.
        if min(numbered) <= 1 and max(numbered) - min(numbered) >= len(numbered):
            last = next(number for number in sorted(numbered) if number + 1 not in numbered)
            yield f"The shard that would follow {numbered[last]} is not among the files. Is it missing?"
