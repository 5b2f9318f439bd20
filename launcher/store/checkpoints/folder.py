"""Decides which run owns a checkpoint folder, and does all the moving and removing in it.

A folder inside a run's own folder belongs to that run. Any other has a note that names its owner.
"""

import contextlib
import fcntl
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from launcher.job.spec import Job
from launcher.migrations import is_path_for_id
from launcher.problems import Refusal
from launcher.store.checkpoints.manifest import MANIFEST
from launcher.store.checkpoints.reader import STEP_TRACKER, Checkpoint, CheckpointDamage, list_checkpoints, step_of
from launcher.store.files import first_free, write_whole
from launcher.store.locks import lock_if_possible
from launcher.store.ownership import OWNER_FILE, Owner, is_same, locked, note_owner, noted_owner
from launcher.store.retention import Retention, remove, set_aside
from launcher.store.run import metrics
from launcher.store.run.folder import RunFolder
from launcher.store.run.saved_job import RunInputs


class _Entry(NamedTuple):
    path: Path
    step: int
    is_routine: bool = False


# Stands for the unknown owner of step-N folders in which no manifest can be read.
_STRANGER = Owner("", "")


def draft_path(folder: Path, step: int) -> Path:
    return folder / f".draft-{step}"


def loaded_by(job: Job, inputs: RunInputs) -> Path | None:
    """Return the path that a run starts from, or None for a branch, which leaves its parent's folder alone."""
    if inputs.parent:
        return None
    # Megatron-style --load names the folder even while it is still empty.
    path = inputs.resume or job.load
    return Path(path) if path else None


class CheckpointFolder:
    def __init__(self, path: Path, run: RunFolder, run_id: str, loads: Path | None = None) -> None:
        """Take `loads` as the path that the run starts from. If that lies here, the run may take the folder over."""
        self.path, self.run, self.run_id, self._loads = path, run, run_id, loads

    @classmethod
    def of(cls, run: RunFolder) -> "CheckpointFolder":
        saved = run.read_job()
        return cls(run.checkpoints(saved.job), run, saved.run_id, loaded_by(saved.job, saved.inputs))

    def checkpoints(self) -> list[Path]:
        """Return the run's own checkpoints, newest first."""
        if self.is_ours():
            return list_checkpoints(self.path)
        return [checkpoint.path for checkpoint in self._readable() if self._is_in_our_history(checkpoint)]

    def is_ours(self) -> bool:
        owner = self._owner()
        if owner is None:
            return True
        if owner.run_id != self.run_id:
            return False
        if is_same(Path(owner.out), self.run.path):
            return True
        # Either the run was moved, or this is a copy, which may have fallen behind its original.
        if owner.is_in_place():
            return False
        newest = next((checkpoint for checkpoint in self._readable() if checkpoint.run_id == self.run_id), None)
        return newest is None or self._is_in_our_history(newest)

    def obstacle(self, is_active: Callable[[RunFolder], bool] = RunFolder.is_running) -> str | None:
        """Return why the run may not save here, or None if it may."""
        owner = self._owner()
        if owner is None or self.is_ours():
            return None
        # A run that asks for the folder by name is held off only by a lock that is known to be held.
        is_in_use = RunFolder.is_locked if self.takes_over() else is_active
        if owner.is_in_place() and is_in_use(RunFolder(owner.out)):
            return f"The run {owner.out} is saving into {self.path}. Stop it first, or name another --checkpoint-dir."
        if self.takes_over():
            return None
        if owner == _STRANGER:
            return f"--checkpoint-dir {self.path} holds step-N folders that no run of ours wrote. Name a new folder."
        if self._enclosing_run() and not self._is_inside_run():
            return f"--checkpoint-dir {self.path} is part of another run's folder. Name a new folder."
        if owner.is_script and set(os.listdir(self.path)) - {OWNER_FILE}:
            return f"{self.path} holds the files of the run {owner.out}. Name a new --checkpoint-dir."
        if not list_checkpoints(self.path):
            return None
        whose = f"{self.path} holds another run's checkpoints, those of {owner.out}"
        if owner.run_id == self.run_id:
            whose += ", and one of the two runs is a copy of the other"
        if self.checkpoints():
            return f"{whose}. Branch off with --resume {shlex.quote(str(self.run.path))} and a new --out."
        return f"{whose}. Name a new --checkpoint-dir, or continue from them with --load."

    def claim(self) -> list[str]:
        """Make the folder the run's own, or refuse, and return any warnings. Call it with the run's lock held."""
        if self._is_inside_run() and not (self.path / OWNER_FILE).exists():
            return []
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path):
            if obstacle := self.obstacle():
                raise Refusal(obstacle)
            warnings = [] if self.is_ours() else self._set_aside_later_steps()
            before, shared_step = self._owner(), 0
            saved_steps = [step_of(path) for path in list_checkpoints(self.path)]
            if before and saved_steps and before.may_be_copied_to(self.run.path, self.run_id):
                shared_step = max(saved_steps)
                warnings.append(
                    f"{before.out} is gone, and this run may be a copy of it. It takes {self.path} over, but --keep "
                    f"spares the checkpoints up to step {shared_step}. Remove them if the original needs them no more."
                )
            elif before and before.run_id == self.run_id:
                shared_step = max((step for step in saved_steps if step <= before.shared_step), default=0)
            self._note_owner(shared_step)
        return warnings

    def _note_owner(self, shared_step: int) -> None:
        note_owner(self.path, Owner.of(self.run.path, self.run_id, shared_step))

    def _set_aside_later_steps(self) -> list[str]:
        """Set aside the checkpoints after the loaded one, which the run will save again. Return a warning for each."""
        if self._loads is None or not is_same(self._loads.parent, self.path):
            return []
        loaded = Checkpoint(self._loads).step
        self.note_newest(loaded)
        later = [path for path in list_checkpoints(self.path) if step_of(path) > loaded]
        return [
            f"The job goes back to {self._loads.name}, so {path} is kept as {set_aside(path, 'replaced').name}."
            for path in later
        ]

    def note_newest(self, step: int) -> None:
        """Point the tracker file at `step`, since a stale one would send the next --load back.

        A tracker that names no step-N folder here is Megatron's own, and is left alone.
        """
        tracker = self.path / STEP_TRACKER
        if tracker.exists() and (self.path / f"step-{tracker.read_text(errors='replace').strip()}").exists():
            write_whole(tracker, f"{step}\n".encode())

    def prune(self, keep: int, keep_every: int, *, only_routine: bool = False) -> Iterator[Path]:
        """Remove the surplus checkpoints, and yield each as it is removed.

        Call it only after a save, so that the newest, which stays, is a good one.
        """
        listed = [_Entry(path, step_of(path)) for path in list_checkpoints(self.path)] if keep else []
        if only_routine:
            listed = [_Entry(one.path, one.step, one.manifest.get("is_routine", False)) for one in self._readable()]
        owner = noted_owner(self.path)
        for path, *_ in Retention(keep, keep_every, owner.shared_step if owner else 0).surplus(listed):
            try:
                with _unless_held(path):
                    # Renamed first, so that an interruption cannot leave half a checkpoint under its own name.
                    doomed = path.rename(draft_path(self.path, step_of(path)))
            except BlockingIOError:
                continue
            remove(doomed)
            yield path

    def remove_drafts(self) -> None:
        drafts = list(self.path.glob(".draft-*"))
        if not (drafts and self.is_ours()):
            return
        for draft in drafts:
            with contextlib.suppress(OSError):
                remove(draft)

    def saved_by_run(self) -> list[Path]:
        """Return the run's checkpoints, without those that it took over from another run."""
        inherited = {checkpoint.path for checkpoint in self._readable() if not self.has_written(checkpoint)}
        if self._is_inside_run():
            inherited = set()
        return [path for path in self.checkpoints() if path not in inherited]

    def set_aside_all(self, earlier: Path) -> Path | None:
        """Move the run's checkpoints away so that it can start again. Return their new folder, if there were any."""
        saved = self.saved_by_run()
        if not saved:
            return None
        is_movable = self._is_inside_run() and not os.path.ismount(self.path)
        target = earlier / self.path.name if is_movable else first_free(self.path, "earlier-")
        target.mkdir()
        for path in reversed(saved):
            path.rename(target / path.name)
        if noted_owner(self.path):
            self._note_owner(shared_step=0)
        return target

    def takes_over(self) -> bool:
        if self._loads is None or self._has_saved():
            return False
        return is_same(self._loads, self.path) or is_same(self._loads.parent, self.path)

    def _owner(self) -> Owner | None:
        """Return the folder's owner, or None if it is nobody's, or lies inside our run and has no note."""
        if noted := noted_owner(self.path):
            return noted
        if self._is_inside_run():
            return None
        if enclosing := self._enclosing_run():
            return Owner(enclosing.read_job().run_id, str(enclosing.path))
        # Before 0.3, and in another run's folder, only the checkpoints themselves say who wrote them.
        if newest := next(self._readable(), None):
            is_ours_by_an_old_path = newest.run_id != self.run_id and self.has_written(newest)
            return None if is_ours_by_an_old_path else Owner(newest.run_id, newest.job.out)
        return _STRANGER if list_checkpoints(self.path) and not self._has_saved() else None

    def _has_saved(self) -> bool:
        return self.run.holds_run() and self.run.last_saved_step() > 0

    def _is_inside_run(self) -> bool:
        return self.path.resolve().is_relative_to(self.run.path.resolve())

    def _enclosing_run(self) -> RunFolder | None:
        """Return the run that has this folder inside it and uses it for checkpoints, by default or by its options."""
        for run in map(RunFolder, self.path.resolve().parents):
            if run.holds_run() and run.launch_script.exists():
                own = (run.path / "checkpoints", run.checkpoints(run.read_job().job))
                return run if any(is_same(self.path, folder) for folder in own) else None
        return None

    def _readable(self) -> Iterator[Checkpoint]:
        for path in list_checkpoints(self.path):
            with contextlib.suppress(CheckpointDamage):
                yield Checkpoint(path)

    def has_written(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.run_id == self.run_id:
            return True
        if not (is_path_for_id(checkpoint.run_id) and is_path_for_id(self.run_id)):
            return False
        then = RunFolder(checkpoint.run_id)
        return is_same(then.path, self.run.path) or (not then.holds_run() and self._has_recorded(checkpoint))

    def _has_recorded(self, checkpoint: Checkpoint) -> bool:
        recorded: int = (self.run.last_metrics() or {"step": 0})["step"]
        return checkpoint.step - len(checkpoint.unwritten_metrics) <= recorded

    def _is_in_our_history(self, checkpoint: Checkpoint) -> bool:
        if not (self.has_written(checkpoint) and self._has_recorded(checkpoint)):
            return False
        last_written = checkpoint.manifest.get("last_written_metrics")
        if last_written is None or checkpoint.step <= self.run.last_saved_step():
            return True
        # Either a full disk or a kill kept the save out of the status, or the original has run these steps again.
        return metrics.holds(self.run.metrics, last_written)


@contextlib.contextmanager
def _unless_held(checkpoint: Path) -> Iterator[None]:
    """Lock a checkpoint for removal, and raise BlockingIOError if a reader holds it.

    No reader can hold one that has no manifest, or that lies on a file system without locks.
    """
    with contextlib.ExitStack() as opened:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            lock_if_possible(opened.enter_context((checkpoint / MANIFEST).open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
