"""Finds the token files that a path means: itself, those in it, those that start with it, or those that match it."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.data.foreign import TOKENS_WITH_HEADER, describe_if_no_text, head_of
from launcher.data.names import (
    family,
    in_counting_order,
    is_megatrons_order,
    is_pattern,
    listing,
    matches,
    names_only_a_part,
    part_named,
    require_clear_parts,
)
from launcher.data.numbering import require_all_shards
from launcher.problems import Refusal


class FileMatches(NamedTuple):
    files: list[Path]
    passed_over: Sequence[Path] = ()


def find_token_files(path: Path, option: str) -> FileMatches:
    if path.suffix in (".npy", ".ds") and path.is_file():
        return FileMatches([path])
    stem = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    if any(Path(f"{stem}{suffix}").is_file() for suffix in (".bin", ".idx")):
        return FileMatches([Path(f"{stem}.bin")])
    if is_pattern(path):
        return _matching(path, option)
    folder, start = (path, "") if path.is_dir() else (path.parent, f"{path.name}_")
    paths = [f"{folder}/{name}" for name in _names_in(folder) if name.startswith(start)]
    elsewhere = []
    if path.is_dir() and not _has_training_data(_token_paths(paths)):
        for inner in filter(os.path.isdir, list(paths)):
            within = [f"{inner}/{name}" for name in _names_in(Path(inner))]
            if part_named(os.path.basename(inner)):
                paths += within
            else:
                elsewhere += _token_paths(within)
    found = _among(paths)
    if not found.files:
        raise Refusal(_explain_absence(path, option))
    _require_one_corpus(path, found.files, option)
    require_all_shards(found.files)
    return found._replace(passed_over=[*found.passed_over, *map(Path, elsewhere)])


def _matching(pattern: Path, option: str) -> FileMatches:
    matched = matches(pattern)
    if not matched:
        raise Refusal(f"No file matches {option} {pattern}. Check the pattern.")
    found = _among([str(match) for match in matched if not match.is_dir()])
    if not found.files:
        names = listing([match.name for match in matched])
        raise Refusal(
            f"{option} {pattern} matches no token files. It matches {names}, and a pattern is only for token files. "
            "Run `gptlaunch prepare` on it first."
        )
    return found


def _token_paths(paths: list[str]) -> list[str]:
    """Return the token files among the paths, in counting order. An index stands for its .bin, which may be missing."""
    found = {f"{path[:-4]}.bin" for path in paths if path.endswith((".bin", ".idx"))}
    found |= {path for path in paths if path.endswith((".ds", ".npy")) and not is_megatrons_order(path)}
    return sorted(found, key=in_counting_order)


def _has_training_data(paths: list[str]) -> bool:
    return any(part_named(os.path.basename(path)) in (None, "training") for path in paths)


def _among(paths: list[str]) -> FileMatches:
    """Pick the token files among the paths.

    Beside another kind of training data, an .npy is taken for something else, such as the documents' offsets.
    """
    paths = _token_paths(paths)
    others = [path for path in paths if not path.endswith(".npy")]
    if _has_training_data(others):
        return FileMatches([*map(Path, others)], [Path(path) for path in paths if path.endswith(".npy")])
    return FileMatches([*map(Path, paths)])


def _require_one_corpus(path: Path, files: list[Path], option: str) -> None:
    """Refuse .bin files whose names suggest several corpora.

    A folder of Megatron's files holds several corpora as often as it holds the shards of one.
    """
    files = [file for file in files if file.suffix == ".bin"]
    if len({family(file.name) for file in files}) <= 1 or all(names_only_a_part(file.name) for file in files):
        return
    parts = {file: part_named(file.name) for file in files}
    require_clear_parts(parts, f"Name each corpus to train on with its own {option}, and the rest with --val-data")
    if files[0].is_file() and TOKENS_WITH_HEADER.match(head_of(files[0])):
        return
    raise Refusal(
        f"{option} {path} could mean {listing([file.stem for file in files])}. Name one, repeat {option} to blend, "
        f"or read them as one by the pattern {shlex.quote(f'{files[0].parent}/*.bin')}."
    )


def _names_in(folder: Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith(".")) if folder.is_dir() else []


def _explain_absence(path: Path, option: str) -> str:
    if not path.parent.is_dir():
        advice = " To plan a job without its data, give --data synthetic." if option == "--data" else ""
        return f"{option} {path} is not a file, a folder or a prefix. There is no folder {path.parent} here.{advice}"
    if not path.is_dir():
        beside = listing(_names_in(path.parent))
        return f"{option} {path} is not a file, a folder or a prefix. {path.parent} holds {beside}."
    names = _names_in(path)
    for entry in (path / name for name in names[:10]):
        if entry.is_file() and (kind := describe_if_no_text(entry, head_of(entry))):
            return kind
        if deeper := _token_paths(_names_in(entry)):
            pattern = f"{path}/**/*{Path(deeper[0]).suffix}"
            return (
                f"{option} {path} holds token files only in its folders. Name one, or give {shlex.quote(pattern)}. "
                "Text needs `gptlaunch prepare` first."
            )
    return f"{option} {path} holds no token files; it holds {listing(names)}. Run `gptlaunch prepare` on it first."
