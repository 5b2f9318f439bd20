"""Keeps hard links to the files of a script's newest checkpoint, so that it stays whole if it is removed too early.

The links take no room until that happens, and they last only while the script runs.
"""

import contextlib
import os
from pathlib import Path

from ..retention import remove, set_aside
from .seals import SEALS, Seal


class Spare:
    def __init__(self, seal: Seal, run: Path, run_id: str) -> None:
        self._seal = seal
        folder = seal.path.parent
        # A link cannot leave its file system, and the script may take all that its folder holds for checkpoints.
        beside = folder.parent / f".{folder.name}.spare-{run_id[-16:].replace('/', '-')}-{seal.name}"
        self._places = (run / SEALS / f"spare-{seal.name}", beside)

    @property
    def path(self) -> Path | None:
        return next(filter(os.path.exists, self._places), None)

    def make(self) -> bool:
        """Make the hard links, and return False if the file system has none, or no room."""
        for place in self._places:
            try:
                for name in self._seal.files:
                    (place / name).parent.mkdir(parents=True, exist_ok=True)
                    os.link((self._seal.path / name).resolve(), place / name)
                return True
            except OSError:
                self.drop()
        return False

    def is_whole(self) -> bool:
        return self.path is not None and not self._seal.fault(self.path, thorough=False)

    def restore(self) -> None:
        """Put the spare in the checkpoint's place, if that has been removed or overwritten."""
        spare, checkpoint = self.path, self._seal.path
        if not (spare and self._seal.fault(thorough=False) and self.is_whole()):
            return
        left = [name for name in self._seal.files if (checkpoint / name).exists()]
        if not all((checkpoint / name).samefile(spare / name) for name in left):
            set_aside(checkpoint, "damaged")
        for name in self._seal.files:
            if not (checkpoint / name).exists():
                (checkpoint / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(spare / name, checkpoint / name)

    def drop(self) -> None:
        for place in self._places:
            with contextlib.suppress(OSError):
                remove(place)
