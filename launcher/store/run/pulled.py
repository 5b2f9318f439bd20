"""Defines the note that marks a run folder as a copy from another machine."""

import json
from pathlib import Path
from typing import NamedTuple

from launcher.migrations import Format
from launcher.store.files import write_json

PULLED = ".pulled.json"


class PullNote(NamedTuple):
    host: str
    home: str
    run_id: str | None
    pulled_at: str
    # Each file has the size and the time with which it came. A comparison's own note has those of its variants.
    files: dict[str, list[int]]

    @classmethod
    def of(cls, folder: Path) -> "PullNote | None":
        try:
            saved = json.loads((folder / PULLED).read_bytes())
            Format.PULL.require(saved["format"], folder / PULLED)
            return cls(*(saved[field] for field in cls._fields))
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, folder: Path) -> None:
        write_json(folder / PULLED, {"format": Format.PULL.version, **self._asdict()})
