"""Reads and writes the note by which a folder outside a run names the one run that saves there."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..migrations import Format, run_id_of
from ..problems import Refusal
from .files import write_json
from .locks import lock_if_possible

OWNER_FILE = ".owner.json"
_ATTRIBUTE = "user.gptlaunch.owner"


class Owner(NamedTuple):
    run_id: str
    # Where the run was when it last began to save here.
    out: str
    # The inode of the run's folder. A rename keeps it, and a copy has another.
    inode: int = 0
    # Steps up to this one may still be needed by the run that the owner is a copy of.
    shared_step: int = 0
    is_script: bool = False

    @classmethod
    def of(cls, run: Path, run_id: str, shared_step: int = 0, *, is_script: bool = False) -> "Owner":
        return cls(run_id, os.path.abspath(run), run.stat().st_ino, shared_step, is_script)

    def is_in_place(self) -> bool:
        """Return whether the run is still where the note says."""
        return bool(self.out) and run_id_at(Path(self.out)) == self.run_id

    def may_be_copied_to(self, run: Path, run_id: str) -> bool:
        """Return whether `run` may be a copy of an owner that has left. A move to another disk looks the same."""
        if self.run_id != run_id or is_same(Path(self.out), run):
            return False
        return not self.is_in_place() and self.inode != run.stat().st_ino


def run_id_at(run: Path) -> str | None:
    """Return the id of the run in that folder."""
    try:
        return run_id_of(json.loads((run / "job.json").read_bytes()))
    except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError, AttributeError):
        return None


def run_at(folder: Path) -> Owner | None:
    """Return the run whose own folder this is, as the owner of all that lies inside."""
    run_id = run_id_at(folder) if os.path.exists(folder / "launch.sh") else None
    return Owner(run_id, str(folder)) if run_id else None


def noted_owner(folder: Path) -> Owner | None:
    path = folder / OWNER_FILE
    content = path.read_bytes() if os.path.exists(path) else _read_attribute(folder)
    if content is None:
        return None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        noted = {"is_script": False, **json.loads(content)}
        Format.OWNER.require(noted["format"], path)
        return Owner(*(noted[field] for field in Owner._fields))
    raise Refusal(f"{path} is not as gptlaunch wrote it. Restore it, or remove it.")


def note_owner(folder: Path, owner: Owner) -> None:
    """Write the owner's note.

    A script may take every entry of its folder for a checkpoint, so it gets an extended attribute where possible.
    """
    if noted_owner(folder) == owner:
        return
    if owner.is_script and not (folder / OWNER_FILE).exists() and note_owner_unseen(folder, owner):
        return
    write_json(folder / OWNER_FILE, _as_json(owner))


def note_owner_unseen(folder: Path, owner: Owner) -> bool:
    """Write the owner's note as an extended attribute. Return False where the file system has none."""
    with contextlib.suppress(OSError):
        os.setxattr(folder, _ATTRIBUTE, json.dumps(_as_json(owner)).encode())
        return True
    return False


def _read_attribute(folder: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        return os.getxattr(folder, _ATTRIBUTE)
    return None


def _as_json(owner: Owner) -> dict[str, object]:
    return {"format": Format.OWNER.version, **owner._asdict()}


def is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return one.resolve() == other.resolve()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        lock_if_possible(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        # Closing would not be enough if the process has forked meanwhile.
        lock_if_possible(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
