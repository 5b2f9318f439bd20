"""Defines a seal, our manifest of a checkpoint that a script has written. Seals lie in the run's `seals/` folder."""

import contextlib
import json
import os
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...migrations import Format
from ...problems import Refusal
from ..files import reason

SEALS = "seals"
_END_BYTES = 2**12
# One rank checksums up to this much before a resume. Files beyond it are known by their size and their two ends.
_MOST_SUMMED_BYTES = 2**31


class SealedFile(NamedTuple):
    size: int
    # The CRC-32 of the file's two ends, and that of all of it. The second is added while the training goes on.
    ends: int
    whole: int | None = None


class Seal(NamedTuple):
    # Counts the trainings of a script that makes several, one after the other.
    training: int
    # Counts the run's saves.
    number: int
    step: int
    path: Path
    # The keys are paths inside the checkpoint. A checkpoint that is one file has the key "".
    files: Mapping[str, SealedFile] = {}
    # How it was trained: its ranks, its batch, its place in the data.
    facts: Mapping[str, Any] = {}
    # False if it holds only weights, or if its step's loss was not finite.
    is_resumable: bool = True
    is_routine: bool = False

    @property
    def name(self) -> str:
        return f"{self.training}-{self.number}"

    def only(self, names: Collection[str]) -> "Seal":
        return self._replace(files={name: file for name, file in self.files.items() if name in names})

    def to_json(self, run: Path) -> dict[str, Any]:
        return {"format": Format.SEAL.version, **self._asdict(), "path": portable(self.path, run)}

    @classmethod
    def read(cls, file: Path, run: Path) -> "Seal | None":
        """Read a seal, or return None if it is gone or torn. A seal is flushed only after its checkpoint."""
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            saved = json.loads(file.read_bytes())
            Format.SEAL.require(saved["format"], file)
            saved["files"] = {name: SealedFile(*entry) for name, entry in saved["files"].items()}
            saved["path"] = located(saved["path"], run)
            return cls(*(saved[field] for field in cls._fields))
        return None

    def fault(self, at: Path | None = None, *, thorough: bool = True) -> str | None:
        """Return how the checkpoint, or its spare `at`, differs from what was sealed."""
        for name, sealed in self.files.items():
            file, label = (at or self.path) / name, name or "it"
            try:
                # A loop's checkpoint may be a folder that also holds its log.
                found = describe_file(file, None if "engine" in self.facts or not name else sealed.size)
                if found.size != sealed.size:
                    return f"{label} has {found.size:,} bytes, and not {sealed.size:,}"
                if found.ends != sealed.ends or (
                    thorough and sealed.whole is not None and _sum(file, found.size) != sealed.whole
                ):
                    return f"{label} has changed since it was saved"
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return f"{label} is missing"
            except OSError as error:
                raise Refusal(
                    f"The checkpoint {self.path} cannot be read: {reason(error)}. It may be whole, so it is not "
                    "skipped. Check the storage and your access to it, and try again."
                ) from None
        return None

    def flushed(self, at: Path) -> "Seal":
        """Force the checkpoint's files, which lie under `at`, onto the disk. Return the seal with their checksums."""
        files, room = dict(self.files), _MOST_SUMMED_BYTES
        for name, sealed in sorted(files.items(), key=lambda pair: pair[1].size):
            with open(at / name, "rb") as file:
                os.fsync(file.fileno())
            room -= sealed.size
            if room >= 0:
                files[name] = sealed._replace(whole=_sum(at / name, sealed.size))
        return self._replace(files=files)


def portable(path: Path, run: Path) -> str:
    """Return a path as it is stored. One inside the run is relative, and any other is RUN/./THE WAY FROM THERE."""
    real, home = path.parent.resolve() / path.name, run.resolve()
    return str(real.relative_to(home)) if real.is_relative_to(home) else f"{home}/./{os.path.relpath(path, home)}"


def located(stored: str, run: Path) -> Path:
    """Return where a stored path is now. One that is gone may have moved along with the run."""
    path = Path(os.path.abspath(run / stored))
    _, is_outside, way = stored.partition("/./")
    moved = Path(os.path.normpath(run.resolve() / way))
    return moved if is_outside and not os.path.lexists(path) and moved.exists() else path


def describe_files(checkpoint: Path) -> dict[str, SealedFile]:
    if not checkpoint.is_dir():
        return {"": describe_file(checkpoint)}
    files = (Path(folder, name) for folder, _, names in os.walk(checkpoint) for name in names)
    return {str(file.relative_to(checkpoint)): describe_file(file) for file in files if file.is_file()}


def describe_file(path: Path, most: int | None = None) -> SealedFile:
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        size = size if most is None else min(size, most)
        ends = [os.pread(file.fileno(), min(size, _END_BYTES), start) for start in (0, max(0, size - _END_BYTES))]
    return SealedFile(size, zlib.crc32(b"".join(ends)))


def _sum(path: Path, size: int) -> int:
    checksum = 0
    with open(path, "rb", buffering=0) as file:
        while block := file.read(min(2**22, size - file.tell())):
            checksum = zlib.crc32(block, checksum)
    return checksum
