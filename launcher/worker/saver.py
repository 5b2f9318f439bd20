"""Saves a step: has the ranks write it, publishes it, and prunes the older ones."""

import contextlib
import time
from typing import Any

from launcher.job.problems import Failure, PassingFailure
from launcher.store.checkpoint_folder import CheckpointFolder, draft_path
from launcher.store.checkpoint_writer import publish
from launcher.store.files import NO_SPACE, reason
from launcher.store.metrics import Record, as_json
from launcher.worker.state import Position, State


class Saver:
    def __init__(self, state: State, checkpoints: CheckpointFolder, saved_job: dict[str, Any], step: int) -> None:
        """`step` is the one that the launch began at, which needs no saving."""
        self._state, self._checkpoints, self._saved_job = state, checkpoints, saved_job
        self.saved_step, self._saved_at = step, time.monotonic()

    def is_due(self, step: int) -> bool:
        every = self._state.job.save_every
        if isinstance(every, str):
            return 0 < float(every.removesuffix("s")) <= time.monotonic() - self._saved_at
        return every > 0 and step % every == 0

    def save(self, position: Position, unwritten_metrics: list[Record]) -> None:
        """Every rank calls it, once `State.is_finite` has said yes."""
        checkpoints, run = self._checkpoints, self._checkpoints.run
        draft = draft_path(checkpoints.path, position.step)
        try:
            entries = self._state.write(draft, position, run.tokenizer)
            if entries:
                if not checkpoints.is_ours():
                    raise Failure(f"Another run has taken {checkpoints.path} over, so this one cannot save there.")
                entries |= {"job": self._saved_job, "unwritten_metrics": [*map(as_json, unwritten_metrics)]}
                # It only tells a run from its copies, which is not worth failing a save for.
                with contextlib.suppress(OSError):
                    entries["last_written_metrics"] = run.last_metrics()
                path = publish(draft, entries)
                with contextlib.suppress(OSError):
                    run.update_status(saved_step=position.step)
                self._tidy_up(position.step)
                run.announce("saved", step=position.step, path=str(path))
        except OSError as error:
            problem = f"Cannot save step {position.step} in {checkpoints.path}: {reason(error)}."
            problem += " Earlier checkpoints are intact."
            if error.errno in NO_SPACE:
                raise Failure(f"{problem} Make room, or lower --keep, and resume.") from error
            raise PassingFailure(f"{problem} Check the storage, and resume.") from error
        self.saved_step, self._saved_at = position.step, time.monotonic()

    def _tidy_up(self, step: int) -> None:
        job, checkpoints = self._state.job, self._checkpoints
        try:
            checkpoints.note_newest(step)
            for _ in checkpoints.prune(job.keep, job.keep_every):
                self._state.heartbeat.beat()
        except OSError as error:
            text = f"Step {step} is saved, but {error.filename} cannot be tidied up: {reason(error)}."
            checkpoints.run.announce("warning", text=text)
