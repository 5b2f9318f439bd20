"""Decides which checkpoints are kept, and removes the others. The built-in trainer and scripts share these rules."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from .files import first_free

# The second routine save is there to go back to if the newest is damaged.
_KEPT_ROUTINE_SAVES = 2


class Retainable(Protocol):
    @property
    def step(self) -> int: ...

    @property
    def is_routine(self) -> bool: ...


_Retainable = TypeVar("_Retainable", bound=Retainable)


class Retention(NamedTuple):
    # 0 keeps all, apart from routine saves.
    keep: int = 0
    keep_every: int = 0
    # Steps up to this one may be needed by the run that this one is a copy of.
    shared_step: int = 0

    def surplus(self, newest_first: Sequence[_Retainable]) -> list[_Retainable]:
        older = newest_first[self.keep :]
        if not self.keep:
            older = [saved for saved in newest_first[_KEPT_ROUTINE_SAVES:] if saved.is_routine]
        return [saved for saved in older if not self._spares(saved.step)]

    def _spares(self, step: int) -> bool:
        return bool(self.keep_every and step % self.keep_every == 0) or 0 < step <= self.shared_step


def set_aside(path: Path, why: str, name: str | None = None) -> Path:
    """Free a checkpoint's name without destroying it."""
    return path.rename(first_free(path.parent, f"{why}-{name or path.name}."))


def remove(path: Path) -> None:
    # Whoever moved a checkpoint away and left a link to it wants it kept.
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
