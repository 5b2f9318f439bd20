"""Shows the supervisor that a job makes progress, also while it loads, validates or saves."""

import contextlib
import time

from launcher.job.spec import Job
from launcher.store.run.folder import RunFolder

# Every rank beats while it loads or saves, and a thousand of them share one file server.
_BEATS_PER_TIMEOUT = 10


class Heartbeat:
    def __init__(self, folder: RunFolder, job: Job) -> None:
        self._file = folder.messages.heartbeat
        self._pause_s = (job.hang_timeout or 3600) / _BEATS_PER_TIMEOUT
        self._beat_at = time.monotonic()

    def beat(self) -> None:
        """Touch the heartbeat file if a beat is due. Call this when a rank finishes a piece of its own work."""
        if time.monotonic() - self._beat_at >= self._pause_s:
            self.beat_now()

    def beat_now(self) -> None:
        self._beat_at = time.monotonic()
        with contextlib.suppress(OSError):
            self._file.touch()
