"""Keeps a script's records while it runs, in rank 0's parent process."""

import contextlib
import queue
import sys
import threading
from collections.abc import Iterator

from launcher.store.run.folder import RunFolder
from launcher.store.run.metrics import Record
from launcher.store.run.script_recorder import ScriptRecorder
from launcher.worker.monitoring.trackers import Trackers


class ScriptRecords:
    def __init__(self, folder: RunFolder, metrics_size: int | None) -> None:
        self._folder = folder
        # A tracker takes seconds to start, and a checkpoint must be noted at once. None ends the queue.
        self._untracked: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._has_failed = False
        self._tracking = threading.Thread(target=self._track, daemon=True)
        self._tracking.start()
        self.recorder = ScriptRecorder(folder, metrics_size, self._untracked.put)

    def close(self, *, has_failed: bool, has_completed: bool) -> None:
        self.recorder.close(has_completed=has_completed)
        self._has_failed = has_failed or bool(self.recorder.verdict)
        self._untracked.put(None)
        self._tracking.join()

    def _track(self) -> None:
        trackers = None
        for record in iter(self._untracked.get, None):
            if trackers is None:
                trackers = Trackers(self._folder.read_job().job, self._folder, record["step"] - 1)
            trackers.log([{name: value for name, value in record.items() if value is not None}])
        if trackers:
            trackers.close(self._has_failed)


@contextlib.contextmanager
def claimed_by_hand(folder: RunFolder) -> Iterator[None]:
    """Lock and prepare the run folder as gptlaunch would have, when `launch.sh` is run by hand."""
    with folder.lock():
        has_our_records = folder.script_notes.exists()
        if has_our_records and folder.read_status().get("state") == "completed":
            earlier = folder.new_earlier_folder()
            folder.set_aside_results(earlier)
            print(f"The finished run's records are now in {earlier}.", file=sys.stderr)
        folder.note_launch()
        yield
