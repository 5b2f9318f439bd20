"""Defines a handle: a small folder that stands for a run or a comparison whose home is on another machine."""

import json
import os
import shlex
from pathlib import Path
from typing import NamedTuple

from launcher.migrations import Format
from launcher.problems import Refusal
from launcher.store.files import write_json

HANDLE = ".handle.json"
# This folder of a handle has the run's records as `report` or `diff` last fetched them.
RECORDS = ".records"


class Handle(NamedTuple):
    path: Path
    host: str
    # These are the run's folder and the project's folder on the host.
    home: str
    folder: str
    # This is the project's folder here.
    project: str
    # False if only the files that the job names were sent.
    is_whole: bool = True
    # The values of these variables are sent again at a resume.
    variables: tuple[str, ...] = ()
    # True if the ranks run in gptlaunch's own environment.
    needs_frameworks: bool = False

    @classmethod
    def around(cls, path: str | Path) -> "Handle | None":
        """Return the handle at this path, or the part of one that the path names, such as a comparison's variant."""
        path = Path(os.path.abspath(path))
        for folder in (path, *path.parents):
            if os.path.isfile(folder / HANDLE):
                handle = cls.read(folder)
                return handle._replace(path=path, home=os.path.normpath(handle.home / path.relative_to(folder)))
        return None

    @classmethod
    def read(cls, folder: Path) -> "Handle":
        try:
            saved = json.loads((folder / HANDLE).read_bytes())
            Format.HANDLE.require(saved["format"], folder / HANDLE)
            handle = cls(folder, *(saved[field] for field in cls._fields[1:]))
            inner = saved["path"].removeprefix(handle.project)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise Refusal(f"{folder / HANDLE} is not as gptlaunch wrote it. Restore it, or remove {folder}.") from None
        # The project may have been moved with its handles.
        if inner != saved["path"] and str(folder).endswith(inner) and not os.path.exists(handle.project):
            return handle._replace(project=str(folder).removesuffix(inner))
        return handle

    def write(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.path / HANDLE, {"format": Format.HANDLE.version, **self._asdict(), "path": str(self.path)})
        (self.path / ".gitignore").write_text("*\n")

    @property
    def records(self) -> Path:
        top = next(folder for folder in (self.path, *self.path.parents) if (folder / HANDLE).is_file())
        return top / RECORDS / self.path.relative_to(top)


def refuse_handle(path: str | Path) -> None:
    if handle := Handle.around(path):
        raise Refusal(
            f"{path} only stands for a run on {handle.host}. Work over there with --on {handle.host}, or bring the "
            f"run here with `gptlaunch pull {shlex.quote(str(path))} --out FOLDER`."
        )
