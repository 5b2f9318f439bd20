"""Decides which of a script's checkpoints count, and does all the moving and removing among them.

A checkpoint counts once it has a seal. While it is being written or removed, a draft names it instead.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...migrations import fault_of_noted_checkpoint
from ...problems import Refusal
from ..files import sync_folder, write_whole
from ..ownership import Owner, note_owner_unseen, noted_owner
from ..retention import Retention, remove, set_aside
from .folders import ScriptFolder
from .notes import noted_as_seals
from .seals import SEALS, Seal, describe_files
from .spares import Spare

_WAY_OUT = "Put it back, or start anew with another --out."


class ScriptCheckpoints:
    def __init__(self, run: Path, run_id: str) -> None:
        self.run, self._run_id = Path(os.path.abspath(run)), run_id
        self.path = self.run / SEALS
        # Rank 0 makes this file as an attempt begins, once only whole checkpoints are left.
        self.recovered = self.run / ".control" / "recovered"

    def folder(self, path: Path) -> ScriptFolder:
        return ScriptFolder(path, self.run, self._run_id)

    def claim(self, folder: Path, began_at: float | None = None) -> None:
        """Make a folder the run's own, or refuse.

        Entries newer than `began_at`, or by default than the attempt's start, count as the script's own.
        """
        newest = self.newest()
        self.folder(folder).claim(began_at or self._began_at(), newest.step if newest else 0)

    def claim_reported(self, checkpoint: Path, step: int) -> None:
        """Claim the folder of a loop's series of checkpoints. One that stands alone may lie among other runs'."""
        has_siblings = any(one.path.parent == checkpoint.parent and one.path != checkpoint for one in self.seals())
        is_numbered = step in map(int, re.findall(r"\d+", checkpoint.name))
        if has_siblings or is_numbered or noted_owner(checkpoint.parent):
            self.claim(checkpoint.parent)
        elif checkpoint.is_dir():
            self.claim(checkpoint)
        if not (checkpoint.is_dir() or checkpoint.is_relative_to(self.run)):
            note_owner_unseen(checkpoint, Owner.of(self.run, self._run_id, is_script=True))

    def _began_at(self) -> float:
        return self.recovered.stat().st_mtime if self.recovered.exists() else time.time()

    def spare(self, seal: Seal) -> Spare:
        return Spare(seal, self.run, self._run_id)

    def seals(self) -> Iterator[Seal]:
        """Yield the run's seals, newest first."""
        if not self.path.exists():
            yield from reversed(noted_as_seals(self.run))
            return
        named = [re.fullmatch(r"(\d+)-(\d+)\.json", name) for name in os.listdir(self.path)]
        for found in sorted(filter(None, named), key=lambda found: (int(found[1]), int(found[2])), reverse=True):
            if seal := Seal.read(self.path / found[0], self.run):
                yield seal

    def was_sealed_earlier(self, path: Path) -> bool:
        """Return whether a checkpoint is from before the run was started again."""
        earlier = (Seal.read(file, self.run) for file in self.run.glob(f"earlier/*/{SEALS}/[0-9]*.json"))
        return any(seal and seal.path == path for seal in earlier)

    def resumable(self, training: int | None = None) -> Iterator[Seal]:
        return (seal for seal in self.seals() if seal.is_resumable and training in (None, seal.training))

    def newest(self, training: int | None = None) -> Seal | None:
        """Return the newest resumable seal whose checkpoint or spare is still there, without checking its files."""
        return next((seal for seal in self.resumable(training) if self._is_there(seal)), None)

    def _is_there(self, seal: Seal) -> bool:
        return os.path.exists(seal.path) or self.spare(seal).path is not None

    def newest_whole(self) -> tuple[Seal | None, list[str]]:
        """Return the seal that the run would resume from, and warnings about those that it skips. Change nothing."""
        whole, faults = self._first_whole(self.resumable())
        if faults and whole is None:
            raise Refusal(f"{faults[0][1]} {_WAY_OUT}")
        if whole is None and any(self.path.glob("[0-9]*.json")) and not any(self.seals()):
            raise Refusal(f"The files in {self.path} are not as gptlaunch wrote them. Restore them, or start anew.")
        # The script may have removed any number of older ones.
        told = [text for index, (seal, text) in enumerate(faults) if index == 0 or os.path.exists(seal.path)]
        return whole, [f"{text} It goes back to step {whole.step}." for text in told if whole]

    def _first_whole(self, seals: Iterator[Seal]) -> tuple[Seal | None, list[tuple[Seal, str]]]:
        faults: list[tuple[Seal, str]] = []
        for seal in seals:
            fault: str | None = "gone"
            if os.path.exists(seal.path):
                fault = seal.fault() or fault_of_noted_checkpoint(seal.path, seal.facts.get("stamp"))
            if not fault or self._can_be_restored(seal):
                return seal, faults
            state = fault if fault == "gone" else f"damaged: {fault}"
            faults.append((seal, f"The run saved step {seal.step} as {seal.path}, which is {state}."))
        return None, faults

    def _can_be_restored(self, seal: Seal) -> bool:
        places = (self.spare(seal).path, _displaced(seal.path))
        return any(place and os.path.exists(place) and not seal.fault(place) for place in places)

    def recover(self) -> list[str]:
        """Leave only whole checkpoints where the script will look, before it starts, and return any warnings."""
        self.settle(removes_drafts=False)
        whole, warnings = self.newest_whole()
        skipped = []
        for training in {seal.training for seal in self.seals()}:
            if whole and training == whole.training:
                skipped += [seal for seal in self.resumable(training) if seal.number > whole.number]
            else:
                skipped += [seal for seal, _ in self._first_whole(self.resumable(training))[1]]
        self._migrate()
        for seal in skipped:
            self.file_of(seal).unlink(missing_ok=True)
            # Another of the run's checkpoints may have that name.
            is_taken = any(other.path == seal.path for other in self.seals())
            if os.path.exists(seal.path) and self._is_ours(seal.path) and not is_taken:
                warnings.append(f"The damaged {seal.path.name} is now {set_aside(seal.path, 'damaged').name}.")
        if newest := self.newest():
            self.spare(newest).make()
        return warnings

    def _migrate(self) -> None:
        """Seal the checkpoints that 0.3 has only noted, as they are now."""
        if self.path.exists() or not (noted := [seal for seal in self.seals() if seal.path.exists()]):
            return
        staged = self.path.with_name(f".{SEALS}.part")
        staged.mkdir(exist_ok=True)
        for seal in noted:
            document = seal._replace(files=describe_files(seal.path), facts={}).to_json(self.run)
            write_whole(staged / f"{seal.name}.json", json.dumps(document).encode())
        staged.rename(self.path)

    def settle(self, *, restores: bool = True, removes_drafts: bool = True) -> None:
        """Undo what an attempt has left half done. Call it only when none of its ranks is left.

        A draft that has outlived its launch may have been written again by hand, so that one is only set aside.
        """
        if not self.path.exists():
            return
        for draft in self.path.glob("draft-*"):
            self.abandon(draft, removes=removes_drafts)
        for seal in self.seals():
            spare = self.spare(seal)
            if restores and seal.is_resumable and spare.path and self._is_ours(seal.path):
                spare.restore()
                restores = bool(seal.fault(thorough=False))
            spare.drop()

    def next_seal(self, training: int, step: int, path: Path, **details: Any) -> Seal:
        """Return the seal, still without its files, of a checkpoint that is about to count."""
        self._migrate()
        self.path.mkdir(exist_ok=True)
        numbers = re.findall(r"\d+-(\d+)", " ".join(os.listdir(self.path)))
        return Seal(training, max(map(int, numbers), default=0) + 1, step, path, **details)

    def make_way(self, seal: Seal) -> Path:
        """Note that a checkpoint is being written, and move what has its name aside until then. Return its draft."""
        draft = self._write(seal, self.path / f"draft-{seal.name}.clearing")
        if os.path.lexists(seal.path) and not self._is_begun_by_script(seal.path):
            remove(_displaced(seal.path))
            seal.path.rename(_displaced(seal.path))
        return draft.rename(draft.with_suffix(".torn"))

    def _is_begun_by_script(self, path: Path) -> bool:
        """Return whether the path is a folder into which the script's callbacks have just put files of their own."""
        if not path.is_dir() or any(seal.path == path for seal in self.seals()):
            return False
        return all(entry.lstat().st_mtime >= self._began_at() for entry in path.iterdir())

    def publish(self, seal: Seal, draft: Path | None = None) -> Seal:
        """Make a checkpoint count. Every rank must have finished writing it."""
        self._take_over_extras(seal)
        seal = seal._replace(files=describe_files(seal.path))
        self._write(seal, self.file_of(seal))
        self._finish(seal)
        if draft:
            draft.unlink()
        return seal

    def _take_over_extras(self, seal: Seal) -> None:
        """Keep what the script's callbacks have added to a step that is saved a second time."""
        displaced = _displaced(seal.path)
        if displaced.is_dir() and any(old.path == seal.path and old.step == seal.step for old in self.seals()):
            for extra in displaced.iterdir():
                if not os.path.lexists(seal.path / extra.name):
                    (shutil.copytree if extra.is_dir() else shutil.copy2)(extra, seal.path / extra.name)

    def amend(self, seal: Seal, is_vital: Callable[[str], bool]) -> Seal:
        """Seal a checkpoint again if the script's callbacks have changed it. Without a vital file it counts no more."""
        files = describe_files(seal.path) if seal.path.exists() else seal.files
        if files == seal.files:
            return seal
        is_resumable = seal.is_resumable and not any(map(is_vital, seal.files.keys() - files.keys()))
        seal = seal._replace(files=files, is_resumable=is_resumable)
        self._write(seal, self.file_of(seal))
        self.spare(seal).drop()
        if is_resumable:
            self.spare(seal).make()
        return seal

    def _finish(self, seal: Seal) -> None:
        """Clear away what a new checkpoint has displaced. The run's own is removed, and anything else is set aside."""
        displaced = _displaced(seal.path)
        if os.path.lexists(displaced):
            before = next((old for old in self.seals() if old.path == seal.path and old.name != seal.name), None)
            is_shared = before and 0 < before.step <= self.folder(seal.path.parent).shared_step
            if before and not (is_shared or before.fault(displaced, thorough=False)):
                remove(displaced)
            else:
                set_aside(displaced, "replaced", seal.path.name)

    def disown(self, seal: Seal) -> None:
        """Note that a checkpoint is not finite. The script may still look for it, so it is set aside only later."""
        self.spare(seal).drop()
        self.file_of(seal).unlink(missing_ok=True)
        self._write(seal, self.path / f"draft-{seal.name}.diverged")

    def abandon(self, draft: Path, *, removes: bool = True) -> None:
        """Clear away what a draft names, and put back what was there before."""
        seal = Seal.read(draft, self.run)
        # The folder may be on another node's own disk, and can be cleared only from there.
        if seal and removes and not seal.path.parent.exists():
            return
        if seal and self._is_ours(seal.path):
            draft = self._clear_away(seal, draft, removes)
        draft.unlink()

    def _clear_away(self, seal: Seal, draft: Path, removes: bool) -> Path:
        path, state = seal.path, draft.suffix
        if self.file_of(seal).exists():
            self._finish(seal)
            return draft
        if state == ".diverged":
            if os.path.lexists(path) and all(other.path != path or other.fault() for other in self.seals()):
                set_aside(path, "diverged")
        elif state != ".clearing" and os.path.lexists(path):
            if removes:
                remove(path)
            else:
                set_aside(path, "unfinished")
        if os.path.lexists(_displaced(path)) and not os.path.lexists(path):
            # From here on, what has that name is no draft of ours.
            draft = draft.rename(draft.with_suffix(".clearing"))
            _displaced(path).rename(path)
        return draft

    def secure(self, seal: Seal) -> None:
        """Force a checkpoint onto the disk, and only then let go of those before it."""
        spare = self.spare(seal)
        try:
            flushed = seal.flushed(spare.path or seal.path)
        except FileNotFoundError:
            return
        if self.file_of(seal).exists() and not seal.fault(spare.path, thorough=False):
            self._write(flushed, self.file_of(seal), durably=True)
            for folder in filter(Path.is_dir, (seal.path, seal.path.parent, self.path)):
                sync_folder(folder)
            self.forget_before(seal)

    def forget_before(self, seal: Seal) -> None:
        """Drop the spares of older checkpoints, and the seals of those that are gone or were written again."""
        for old in self.seals():
            is_older = (old.training, old.number) < (seal.training, seal.number)
            if is_older and (seal.is_resumable or not old.is_resumable):
                self.spare(old).drop()
                if old.path == seal.path or not os.path.exists(old.path):
                    self.file_of(old).unlink(missing_ok=True)

    def prune(self, newest: Seal, keeping: Retention, is_needed: Callable[[Seal], bool]) -> None:
        """Remove the surplus in a new checkpoint's folder. Call it once that one is secure."""
        folder = self.folder(newest.path.parent)
        # Names that differ in more than their numbers, such as best.pt, are no part of one series.
        beside = [seal for seal in self.seals() if _series(seal) == _series(newest) and os.path.exists(seal.path)]
        beside.sort(key=lambda seal: seal.number, reverse=True)
        needed = {newest.path, *(seal.path for seal in beside if is_needed(seal))}
        if keeping.keep > 1:
            # As with the Trainer's own limit, its best checkpoint is one of those that are kept.
            beside.sort(key=lambda seal: seal.path not in needed)
        last_resumable = self.newest()
        for seal in keeping._replace(shared_step=folder.shared_step).surplus(beside):
            if seal.path not in needed and seal != last_resumable and folder.is_ours():
                self.spare(seal).drop()
                self.abandon(self.file_of(seal).rename(self.path / f"draft-{seal.name}.pruned"))

    def _is_ours(self, checkpoint: Path) -> bool:
        return self.folder(checkpoint.parent).is_ours()

    def file_of(self, seal: Seal) -> Path:
        return self.path / f"{seal.name}.json"

    def _write(self, seal: Seal, file: Path, *, durably: bool = False) -> Path:
        write_whole(file, json.dumps(seal.to_json(self.run)).encode(), durably=durably)
        return file


def _series(seal: Seal) -> tuple[Path, str]:
    return seal.path.parent, re.sub(r"\d+", "", seal.path.name)


def _displaced(path: Path) -> Path:
    return path.with_name(f".displaced-{path.name}.part")
