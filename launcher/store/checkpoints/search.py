"""Finds the checkpoint that a path stands for, or that a run began from."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from launcher.migrations import names_itself_as_origin
from launcher.problems import Refusal
from launcher.store.checkpoints.folder import CheckpointFolder
from launcher.store.checkpoints.reader import Checkpoint, CheckpointDamage, held, is_checkpoint, list_checkpoints
from launcher.store.files import reason
from launcher.store.run.folder import RunFolder
from launcher.store.run.handle import refuse_handle
from launcher.store.run.saved_job import Parent
from launcher.store.scripts.notes import SCRIPT_NOTES
from launcher.store.scripts.result import SavedModel, saved_model

# Larger checkpoints have their checksums verified by the ranks, in parallel, and only their sizes before launch.
_VERIFY_BEFORE_LAUNCH_BYTES = 2**31
# A live run can remove a checkpoint between our seeing it and holding it.
_LISTINGS = 20


def is_run_or_checkpoint(name: str) -> bool:
    """Return whether `name`, an absolute path or a name on the hub, holds a run or checkpoints."""
    return name.startswith("/") and (RunFolder(name).holds_run() or bool(checkpoints_under(Path(name))))


def model_of_script(path: Path) -> SavedModel | None:
    """Return the model of a script's run at `path`, or None if that is no such run. Refuse if it has saved none.

    A relative path is a name on the hub.
    """
    run = RunFolder(path)
    if path.is_absolute():
        refuse_handle(path)
    if not (path.is_absolute() and run.holds_run() and run.read_job().job.runs_users_script):
        return None
    saved = saved_model(run.script_checkpoints(), verifies=True)
    if saved is None:
        raise Refusal(
            f"The script of {path} has saved no model of transformers or adapter of PEFT that is still as it saved it. "
            "If it has written one in another way, name that folder."
        )
    return saved


def checkpoints_under(path: Path) -> list[Path]:
    """Return the checkpoints that a user means by `path`, newest first: itself, a run's own, or a folder's."""
    run = RunFolder(path)
    if run.holds_run():
        return CheckpointFolder.of(run).checkpoints()
    return [path] if is_checkpoint(path) else list_checkpoints(path)


class Origin(NamedTuple):
    """Names what a run starts from for as long as it has saved nothing itself."""

    path: Path
    parent: Parent | None = None

    @classmethod
    def of(cls, run: RunFolder) -> "Origin | None":
        inputs = run.read_job().inputs
        if not inputs.resume or names_itself_as_origin(inputs.resume, run.path):
            return None
        return cls(Path(inputs.resume), inputs.parent)

    def checkpoints(self) -> list[Path]:
        """Return the origin's checkpoints, newest first. There are none if another run has taken the parent's place."""
        if self.parent:
            parent = RunFolder(self.parent.out)
            if not parent.holds_run() or parent.read_job().run_id != self.parent.run_id:
                return []
        return checkpoints_under(self.path)

    def describe_loss(self) -> str:
        return (
            f"The run has saved nothing yet and starts from {self.path}, where no whole checkpoint of that run is now. "
            "Put it back, or start anew in another --out."
        )


@contextlib.contextmanager
def best_checkpoint(
    path: Path, candidates: Callable[[], list[Path]] | None = None, *, thorough: bool = False
) -> Iterator[tuple[Checkpoint, list[str]]]:
    """Yield the first whole checkpoint under `path`, held against pruning, and a warning for each that was skipped."""
    faults: dict[Path, str] = {}
    for _ in range(_LISTINGS):
        has_vanished = False
        for candidate in candidates() if candidates else checkpoints_under(path):
            with held(candidate):
                try:
                    checkpoint = _open_whole(candidate, thorough)
                except CheckpointDamage as fault:
                    if has_vanished := not candidate.exists():
                        break
                    faults[candidate] = f"The checkpoint {candidate} is damaged: {fault}."
                    continue
                yield checkpoint, [f"{fault} Using {candidate.name} instead." for fault in faults.values()]
                return
        if not has_vanished:
            break
    if faults:
        raise Refusal(*(f"{fault} Restore it, or name another checkpoint." for fault in faults.values()))
    if (path / SCRIPT_NOTES).exists() or (path / "trainer_state.json").exists():
        raise Refusal(
            f"{path} holds a script's own checkpoint, which only that script reads. `gptlaunch run --resume RUN` "
            "continues the script's run, and what it has saved as a model loads with its own library."
        )
    state = "holds no checkpoint" if path.exists() else "does not exist"
    raise Refusal(f"{path} {state}. Name a run folder that has saved, or one of its checkpoints/step-N folders.")


def _open_whole(path: Path, thorough: bool) -> Checkpoint:
    try:
        checkpoint = Checkpoint(path)
        if checkpoint.is_partly_elsewhere and not thorough:
            # The ranks fetch and check the tensors that they need.
            for name in checkpoint.files:
                if not name.endswith(".safetensors"):
                    checkpoint.check_file(name)
        elif thorough or sum(entry["bytes"] for entry in checkpoint.files.values()) <= _VERIFY_BEFORE_LAUNCH_BYTES:
            checkpoint.verify()
        else:
            for name in checkpoint.files:
                checkpoint.check_size(name)
    except OSError as error:
        raise Refusal(
            f"The checkpoint {path} cannot be read: {reason(error)}. It may be whole, so it is not skipped. "
            "Check the storage and your access to it, and try again."
        ) from None
    return checkpoint


def describe_missing(run: RunFolder) -> str:
    """Return the message for a run that has saved, and finds none of its checkpoints."""
    step = f" step {run.last_saved_step()}" if run.last_saved_step() else ""
    return (
        f"{run.path} had saved{step}, and {CheckpointFolder.of(run).path} holds no whole "
        "checkpoint of it now. Put one back, name one elsewhere with --resume, or start anew in another --out."
    )
