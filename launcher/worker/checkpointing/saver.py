"""Saves a step. Training stops for a copy, and threads then write it, publish it and prune the older ones."""

import contextlib
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from launcher.control_groups import usable_memory
from launcher.data.order import Order
from launcher.plan.saving import buffer_bytes
from launcher.problems import Failure, PassingFailure
from launcher.save_interval import SaveInterval
from launcher.store.checkpoints.folder import CheckpointFolder, draft_path
from launcher.store.checkpoints.manifest import FileEntry, Manifest, SavedState
from launcher.store.checkpoints.writer import RankWriter, publish
from launcher.store.files import NO_SPACE, reason
from launcher.store.run.events import Saved, Warned
from launcher.store.run.folder import RunFolder
from launcher.store.run.metrics import Record, as_json
from launcher.store.run.saved_job import SavedJob
from launcher.worker.checkpointing.state import Position, State
from launcher.worker.monitoring.recorder import peak_memory

_LONGEST_SAVE_S = 1800


class _Draft(NamedTuple):
    step: int
    path: Path
    writer: RankWriter
    # Only rank 0 has the manifest, which still lacks the files.
    manifest: Manifest | None


class Saver:
    def __init__(
        self, state: State, checkpoints: CheckpointFolder, saved_job: SavedJob, step: int, order: Order
    ) -> None:
        """Start at `step`, the one that the launch began at, which needs no saving."""
        self._state, self._checkpoints, self._saved_job = state, checkpoints, saved_job
        self._order, self.saves_by_default = order, saved_job.saves_by_default
        self.saved_step, self._saved_at = step, time.monotonic()
        self._thread = ThreadPoolExecutor(1, "publisher")
        self._saving: Future[None] | None = None
        self._begun_at = 0.0

    # The thread's messages would mix with the loop's in any other group.
    @cached_property
    def _group(self) -> dist.ProcessGroup:
        return self._state.ranks.new_host_group()

    @cached_property
    def _buffer_bytes(self) -> int:
        job = self._state.job
        return buffer_bytes(job, usable_memory() - job.gpus * peak_memory(torch.device("cpu")))

    def is_due(self, step: int) -> bool:
        every = SaveInterval.of(self._state.job.save_every)
        if not every.seconds:
            return every.is_due_at(step)
        # Rank 0's clock decides, and counts from the end of the last save.
        if self._state.ranks.rank > 0 or (self._saving and not self._saving.done()):
            return False
        return every.is_due_after(time.monotonic() - self._saved_at)

    def begin(self, position: Position, unwritten_metrics: list[Record], *, is_routine: bool) -> None:
        """Copy the state and start writing it in the background.

        Every rank must call this, after `wait` and once `State.is_finite` has returned True.
        """
        state, run = self._state, self._checkpoints.run
        path = draft_path(self._checkpoints.path, position.step)
        writer = RankWriter(path, state.ranks.rank, self._buffer_bytes, state.heartbeat.beat)
        manifest = None
        if described := state.copy_to(writer, position):
            manifest = self._manifest(described, unwritten_metrics, is_routine)
            for file in filter(Path.exists, (run.tokenizer, run.base_model)):
                writer.add_copy(file)
        self.saved_step, self._begun_at = position.step, time.monotonic()
        self._saving = self._thread.submit(self._finish, _Draft(position.step, path, writer, manifest), self._group)

    def check(self) -> None:
        """Raise the error of a failed save. Wait for an overdue save, so that a stuck one shows as a hang."""
        is_overdue = time.monotonic() - self._begun_at > (self._state.job.hang_timeout or _LONGEST_SAVE_S)
        if self._saving and (self._saving.done() or is_overdue):
            self.wait()

    def wait(self) -> None:
        """Wait for the save that is under way, and raise its error if it failed."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _manifest(self, described: SavedState, unwritten_metrics: list[Record], is_routine: bool) -> Manifest:
        return {
            **described,
            "job": self._saved_job.without_secrets().document,
            "order": self._order.to_json(),
            "is_routine": is_routine,
            "unwritten_metrics": [as_json(record) for record in unwritten_metrics],
            "last_written_metrics": _last_written_metrics(self._checkpoints.run),
        }

    def _finish(self, draft: _Draft, group: dist.ProcessGroup) -> None:
        parts = self._state.ranks.gather(_files_or_error(draft.writer), group)
        try:
            if draft.manifest:
                self._publish(draft.path, {**draft.manifest, "files": _joined(parts)})
        except OSError as error:
            problem = f"Cannot save step {draft.step} in {self._checkpoints.path}: {reason(error)}."
            problem += " Earlier checkpoints are intact."
            if error.errno in NO_SPACE:
                raise Failure(f"{problem} Make room, or lower --keep, and resume.") from error
            raise PassingFailure(f"{problem} Check the storage, and resume.") from error
        finally:
            # A rank that ended before rank 0 has published would take rank 0 with it.
            dist.barrier(group)
        self._saved_at = time.monotonic()

    def _publish(self, draft: Path, manifest: Manifest) -> None:
        checkpoints, step = self._checkpoints, manifest["step"]
        if not checkpoints.is_ours():
            raise Failure(f"Another run has taken {checkpoints.path} over, so this one cannot save there.")
        path = publish(draft, manifest)
        with contextlib.suppress(OSError):
            checkpoints.run.update_status(saved_step=step)
        self._tidy_up(step)
        checkpoints.run.messages.announce(Saved(step=step, path=str(path)))

    def _tidy_up(self, step: int) -> None:
        job, checkpoints = self._state.job, self._checkpoints
        try:
            checkpoints.note_newest(step)
            for _ in checkpoints.prune(job.keep, job.keep_every, only_routine=self.saves_by_default and not job.keep):
                self._state.heartbeat.beat()
        except OSError as error:
            text = f"Step {step} is saved, but {error.filename} cannot be tidied up: {reason(error)}."
            checkpoints.run.messages.announce(Warned(text))


def _files_or_error(writer: RankWriter) -> dict[str, FileEntry] | OSError:
    try:
        return writer.finish()
    except OSError as error:
        return error


def _joined(parts: list[dict[str, FileEntry] | OSError]) -> dict[str, FileEntry]:
    files = {}
    for part in parts:
        if isinstance(part, OSError):
            raise part
        files.update(part)
    return files


def _last_written_metrics(run: RunFolder) -> Record | None:
    """Return the last metrics record, or None if it cannot be read.

    The record only tells a run from its copies, which is not worth failing a save for.
    """
    try:
        return run.last_metrics()
    except OSError:
        return None
