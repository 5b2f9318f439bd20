"""Saves a step: has the ranks write it, publishes it, and prunes the older ones."""

import contextlib
import time

from launcher.problems import Failure, PassingFailure
from launcher.store.checkpoint_folder import CheckpointFolder, draft_path
from launcher.store.checkpoint_writer import publish
from launcher.store.events import Saved, Warned
from launcher.store.files import NO_SPACE, reason
from launcher.store.manifest import Manifest
from launcher.store.metrics import Record, as_json
from launcher.store.run_folder import RunFolder
from launcher.store.saved_job import SavedJob
from launcher.worker.state import Position, State


class Saver:
    def __init__(self, state: State, checkpoints: CheckpointFolder, saved_job: SavedJob, step: int) -> None:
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
            written = self._state.write(draft, position, (run.tokenizer, run.base_model))
            if written:
                if not checkpoints.is_ours():
                    raise Failure(f"Another run has taken {checkpoints.path} over, so this one cannot save there.")
                manifest: Manifest = {
                    **written,
                    "job": self._saved_job.document,
                    "unwritten_metrics": [as_json(record) for record in unwritten_metrics],
                    "last_written_metrics": _last_written_metrics(run),
                }
                path = publish(draft, manifest)
                with contextlib.suppress(OSError):
                    run.update_status(saved_step=position.step)
                self._tidy_up(position.step)
                run.announce(Saved(step=position.step, path=str(path)))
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
            checkpoints.run.announce(Warned(text))


def _last_written_metrics(run: RunFolder) -> Record | None:
    """They only tell a run from its copies, which is not worth failing a save for."""
    try:
        return run.last_metrics()
    except OSError:
        return None
