"""Decides which run owns a folder that a script saves into, wherever the script puts it."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from ...problems import Refusal
from ..liveness import is_claimed
from ..ownership import OWNER_FILE, Owner, is_same, locked, note_owner, note_owner_unseen, noted_owner, run_at
from .seals import SEALS


def is_running(run: Path) -> bool:
    return is_claimed(run / ".control")


class ScriptFolder:
    def __init__(self, path: Path, run: Path, run_id: str) -> None:
        self.path, self._run, self._run_id = path, run, run_id

    def other_owner(self) -> Owner | None:
        """Return the run that last claimed the folder or has it inside its own, unless that is ours."""
        if self._is_inside_run():
            return None
        owner = noted_owner(self.path) or self._enclosing_run()
        if owner is None or owner.run_id != self._run_id:
            return owner
        if is_same(Path(owner.out), self._run):
            return None
        # Either our run was moved, or it is a copy, which may have fallen behind its original.
        if owner.is_in_place() or (owner.may_be_copied_to(self._run, self._run_id) and self._has_unknown_saves()):
            return owner
        return None

    def is_ours(self) -> bool:
        return self.other_owner() is None or self._is_everyones()

    def obstacle(self, began_at: float, is_active: Callable[[Path], bool] = is_running) -> str | None:
        """Return why the run may not save here. What was written after `began_at` is taken for its script's."""
        owner = self.other_owner()
        if owner is None or self._is_everyones():
            return None
        way_out = "Give this run a folder of its own, such as {out}/model in an argument after --."
        if owner.is_in_place() and is_active(Path(owner.out)):
            return f"The run {owner.out} is saving into {self.path}. {way_out}"
        if not any(written < began_at for written in self._times_of_entries()):
            return None
        whose = f"{self.path} holds the files of another run, {owner.out}"
        if not owner.is_in_place() and owner.run_id != self._run_id:
            gone = f"{self.path} holds the files of an earlier run, which has been moved or removed from {owner.out}"
            return f"{gone}. {way_out} Or remove the folder, if you need them no more."
        if owner.run_id == self._run_id:
            return f"{whose}, and one of the two runs is a copy of the other. Resume that run."
        return f"{whose}. {way_out} Or resume that run, or remove the folder."

    def claim(self, began_at: float, saved_step: int = 0) -> None:
        """Make the folder the run's own, or refuse. `saved_step` is the newest step that the run has saved."""
        if self._is_inside_run():
            return
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path):
            if obstacle := self.obstacle(began_at):
                raise Refusal(obstacle)
            before, shared_step = noted_owner(self.path), 0
            if before and before.run_id == self._run_id:
                shared_step = saved_step if before.may_be_copied_to(self._run, self._run_id) else before.shared_step
            owner = Owner.of(self._run, self._run_id, shared_step, is_script=True)
            if not self._is_everyones():
                note_owner(self.path, owner)
            elif not (before and before.is_in_place()):
                # This note keeps no run out, and only tells whose checkpoints must not be overwritten.
                note_owner_unseen(self.path, owner)

    def release_if_empty(self) -> None:
        """Remove the owner's note if the folder holds nothing else. Many scripts refuse a folder that is not empty."""
        with contextlib.suppress(OSError):
            if os.listdir(self.path) == [OWNER_FILE] and self.other_owner() is None:
                (self.path / OWNER_FILE).unlink()

    @property
    def shared_step(self) -> int:
        owner = None if self._is_inside_run() else noted_owner(self.path)
        return owner.shared_step if owner else 0

    def _is_inside_run(self) -> bool:
        return self.path.resolve().is_relative_to(self._run.resolve())

    def _is_everyones(self) -> bool:
        """Return whether no run can have the folder to itself, as with the one that the run was started in."""
        with contextlib.suppress(OSError, ValueError):
            workdir = json.loads((self._run / "job.json").read_bytes()).get("workdir")
            common = (Path(workdir or "/"), Path(os.path.expanduser("~")), Path("/tmp"))
            return any(folder.resolve().is_relative_to(self.path.resolve()) for folder in common)
        return False

    def _enclosing_run(self) -> Owner | None:
        path = self.path.resolve()
        return next(filter(None, map(run_at, (path, *path.parents))), None)

    def _has_unknown_saves(self) -> bool:
        records = [*(self._run / SEALS).glob("*.*"), *self._run.glob("status.json")]
        known = max((record.stat().st_mtime for record in records), default=0.0)
        return any(written > known for written in self._times_of_entries())

    def _times_of_entries(self) -> list[float]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return [entry.lstat().st_mtime for entry in self.path.iterdir() if entry.name != OWNER_FILE]
        return []
