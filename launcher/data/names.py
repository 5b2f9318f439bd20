"""Works out what paths say: which files a pattern matches, and which of them are held out from training."""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path

from launcher.problems import Refusal

TOKEN_SUFFIXES = (".bin", ".idx", ".npy", ".ds")
# What `prepare` writes. Its note comes first, and the .bin last, so that it is never found without the others.
PREPARED_SUFFIXES = (".gptlaunch.json", ".tokenizer.json", ".idx", ".bin")
_WORDS = {
    "training": {"train", "training"},
    "validation": {"val", "valid", "validation", "dev", "eval", "evaluation", "heldout", "holdout"},
    "test": {"test", "testing"},
}
_PART_OF_WORD = {word: part for part, words in _WORDS.items() for word in words}
_NUMBERING = re.compile(rf"(shard|part|chunk|file|rank|{'|'.join(_PART_OF_WORD)})?[0-9]*")
_JOINED = re.compile(rf"(?<![a-z])({'|'.join(_PART_OF_WORD)})(?=(set|data|split)s?(?![a-z]))")
# These may follow the word for a part, and say nothing of a corpus.
_FILLERS = {
    *("set", "sets", "data", "split", "shard", "part", "chunk", "file", "rank", "of"),
    *("text", "document", "sentence", "tokens", "ids", "json", "jsonl", "csv", "tsv", "txt"),
    *("bin", "npy", "ds", "ndjson", "parquet", "arrow", "feather", "gz", "zst", "zstd", "xz", "bz"),
}
_LISTED = 10


def is_prepared(file: Path) -> bool:
    for suffix in PREPARED_SUFFIXES:
        if file.name.endswith(suffix):
            return os.path.isfile(str(file).removesuffix(suffix) + PREPARED_SUFFIXES[0])
    return False


def is_megatrons_order(path: str) -> bool:
    """Return whether this is one of the .npy files in which Megatron writes its sample order beside the data."""
    return re.search(r"_(doc|sample|shuffle)_idx\.npy$|-(document|sample|shuffle)_index\.npy$", path) is not None


def is_pattern(path: Path) -> bool:
    return re.search(r"[*?[]", str(path.relative_to(_existing_start(path)))) is not None


def _existing_start(path: Path) -> Path:
    """Return the longest start of the path that exists. That part is no pattern, whatever its name holds."""
    return next(start for start in (path, *path.parents) if os.path.lexists(start))


def matches(pattern: Path) -> list[Path]:
    """Return the paths that match a shell pattern, in which ** stands for any depth."""
    root = _existing_start(pattern)
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return [root / name for name in sorted(found)]


def _words(text: str) -> list[str]:
    """Return the words of a name in lower case, with trainSet and valset as two each."""
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    return re.findall("[a-z]+", _JOINED.sub(r"\1 ", apart))


def part_named(relative_path: str) -> str | None:
    """Return the part that a path names: "training", "validation", "test" or None.

    The last word for a part decides, as in train_data/val.bin, unless a folder is named for validation or test.
    """
    folders = reversed(relative_path.lower().split("/")[:-1])
    folder_part = next((_PART_OF_WORD[folder] for folder in folders if folder in _PART_OF_WORD), None)
    if folder_part in ("validation", "test"):
        # A training shard that was moved there keeps its name.
        return folder_part
    return next((_PART_OF_WORD[word] for word in reversed(_words(relative_path)) if word in _PART_OF_WORD), None)


def names_only_a_part(name: str) -> bool:
    """Return whether a name is like val.bin or trainSet_01.bin, and says nothing of a corpus."""
    return bool(part_named(name)) and all(word in _PART_OF_WORD or word in _FILLERS for word in _words(name))


def require_clear_parts(parts: Mapping[Path, str | None], remedy: str) -> None:
    """Refuse to hold out a file such as dev-docs.bin, whose word for a part may only describe its content."""
    held_out = {file: part for file, part in parts.items() if part not in (None, "training")}
    if len(held_out) in (0, len(parts)):
        return
    families = {family(file.name) for file in parts if file not in held_out}
    for file, part in held_out.items():
        if part_named(file.name) != part:
            continue
        # What follows a count of shards is a hash.
        name = re.split(r"\d-of-\d", file.name)[0]
        words = [word for word in _words(name) if word not in _FILLERS and len(word) > 1]
        folder = part_named(file.parent.name)
        is_clear = not words or words[-1] in _PART_OF_WORD or "validation" in words or family(file.name) in families
        if file.parent.name.lower() in _WORDS["training"]:
            is_clear = names_only_a_part(name) or family(file.name) in families
        if not (is_clear or folder in ("validation", "test")):
            raise Refusal(f"By its name, {file} could be {part} data, or a corpus to train on. {remedy}.")


def parts_named(files: list[Path]) -> list[str | None]:
    """Return the part that each file's path names, ignoring the folders that all of the files are in."""
    names = [os.path.abspath(file) for file in files]
    shared = len(os.path.commonpath(list({os.path.dirname(name) for name in names})))
    return [part_named(name[shared:]) for name in names]


def family(name: str) -> tuple[str, ...]:
    """Return a key that the shards and parts of one corpus share. A number within a word, as in v2, stays in it."""
    words = re.findall(r"[^\W_]+", name.lower())
    return tuple(word for word in words if not _NUMBERING.fullmatch(word))


def in_counting_order(name: str) -> list[str | int]:
    """Return a sort key that puts shard 2 before shard 10."""
    pieces: list[str | int] = list(re.split("([0-9]+)", name))
    pieces[1::2] = map(int, pieces[1::2])
    return pieces


def listing(names: list[str]) -> str:
    if len(names) > _LISTED:
        return f"{', '.join(names[:_LISTED])} and {len(names) - _LISTED:,} more"
    return ", ".join(names) or "nothing"
