"""Works out what a `--data` value names, and looks inside it."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from launcher.data.foreign import HEAD_BYTES, refuse_if_foreign, refuse_if_text
from launcher.job.values import split_weight
from launcher.problems import Refusal

if TYPE_CHECKING:
    from launcher.store.token_files import TokenFile

BUILTIN = "the built-in text"
SYNTHETIC = "synthetic"
_SAMPLED_BLOCKS = 256
_BLOCK_BYTES = 2**18
_LISTED = 10


class DataSource(NamedTuple):
    label: str
    weight: float | None = None
    text: Path | None = None
    tokens: "TokenFile | None" = None
    # nanoGPT's val.bin.
    held_out: "TokenFile | None" = None


def locate(value: str) -> DataSource:
    name, weight = split_weight(value)
    if name == SYNTHETIC:
        return DataSource(name, weight)
    path = Path(name)
    try:
        if path.is_file() and path.suffix not in (".bin", ".idx"):
            from launcher.data.corpus import Corpus

            Corpus([path]).check_beginning()
            return DataSource(name, weight, text=path)
        from launcher.store.token_files import open_token_file

        prefixes = _prefixes(path)
        _refuse_foreign_files(path, prefixes)
        if path.is_dir() and [prefix.name for prefix in prefixes] == ["train", "val"]:
            return DataSource(name, weight, None, *map(open_token_file, prefixes))
        if len(prefixes) == 1:
            return DataSource(name, weight, tokens=open_token_file(prefixes[0]))
        raise Refusal(_explain(path, prefixes))
    except OSError as error:
        raise Refusal(f"Cannot read --data {error.filename or path}: {error.strerror}.") from None


def _refuse_foreign_files(path: Path, prefixes: list[Path]) -> None:
    """Only an index vouches for what a .bin holds. A folder without one is told by its first files."""
    files = [Path(f"{prefix}.bin") for prefix in prefixes if not Path(f"{prefix}.idx").exists()]
    if not prefixes:
        files = [path / name for name in _names_in(path)]
    for file in filter(Path.is_file, files[:_LISTED]):
        with file.open("rb") as content:
            head = content.read(HEAD_BYTES)
        # Gzipped text is for `prepare`, which the refusal that follows names.
        if prefixes or file.suffix != ".gz":
            refuse_if_foreign(file, head)
        if prefixes:
            refuse_if_text(file, head)


def _names_in(folder: Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith(".")) if folder.is_dir() else []


def _prefixes(path: Path) -> list[Path]:
    """The token files that `path` could mean: itself, those in it, or those that start with it."""
    stem = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    if any(Path(f"{stem}{suffix}").is_file() for suffix in (".bin", ".idx")):
        return [stem]
    folder, start = (path, "") if path.is_dir() else (path.parent, f"{path.name}_")
    names = [name for name in _names_in(folder) if name.startswith(start) and name.endswith((".bin", ".idx"))]
    return sorted({folder / name[:-4] for name in names})


def _explain(path: Path, prefixes: list[Path]) -> str:
    if prefixes:
        return f"--data {path} could mean {_listing([p.name for p in prefixes])}. Name one, or repeat --data to blend."
    if path.is_dir():
        found = _listing(_names_in(path))
        return f"--data {path} holds no token files; it holds {found}. Run `gptlaunch prepare` on it first."
    return f"--data {path} is not a file, a folder or a prefix. {path.parent} holds {_listing(_names_in(path.parent))}."


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more or "nothing"


def sampled_blocks(path: Path) -> list[bytes]:
    """All of a file up to 64 MiB; of a larger one, that much in evenly spaced blocks."""
    blocks = -(-path.stat().st_size // _BLOCK_BYTES)
    picked = sorted({index * (blocks - 1) // (_SAMPLED_BLOCKS - 1) for index in range(_SAMPLED_BLOCKS)})
    with path.open("rb") as file:
        return [os.pread(file.fileno(), _BLOCK_BYTES, index * _BLOCK_BYTES) for index in picked if index >= 0]


def identify(*parts: bytes | str | int) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else str(part).encode())
    return digest.hexdigest()[:16]


def has_changed(path: Path, dtype: str, identity: str) -> bool:
    """Whether a token file is no longer the one that `survey` saw."""
    import numpy as np

    return identify(path.stat().st_size // np.dtype(dtype).itemsize, *sampled_blocks(path)) != identity


def survey(file: "TokenFile") -> tuple[str, int, int]:
    """A token file's identity, and the lowest and highest ids in its sampled blocks."""
    import numpy as np

    blocks = sampled_blocks(file.path)
    arrays = [np.frombuffer(block, file.dtype) for block in blocks]
    return identify(file.tokens, *blocks), min(int(a.min()) for a in arrays), max(int(a.max()) for a in arrays)
