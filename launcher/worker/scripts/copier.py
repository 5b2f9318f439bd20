"""Records the script's reports in a thread of rank 0's parent process, which the script cannot block or crash."""

import contextlib
import importlib
import json
import mmap
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_POLL_S = 0.05


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


class Copier:
    """Runs the thread that records the script's reports. Create it before the script starts."""

    def __init__(self, rank: Any, load_our_package: Callable[[], None]) -> None:
        self._rank = rank
        self._load_our_package = load_our_package
        self._reports: Path = rank.folder / ".control" / "reports.jsonl"
        # When `launch.sh` is run by hand, the folder may belong to a live job, whose metrics are not ours to write.
        self._is_wanted = rank.number == "0" and (rank.is_supervised or not rank.is_run_locked())
        # The other ranks report to /dev/null, so that every rank can run the same code.
        os.environ["GPTLAUNCH_METRICS"] = str(self._reports) if self._is_wanted else os.devnull
        if self._is_wanted and not rank.is_supervised:
            for name in (self._reports.name, "reports-copied", "reports-sealed", "events.jsonl"):
                self._reports.with_name(name).unlink(missing_ok=True)
        if self._is_wanted:
            # A script may report a secret among its settings.
            with contextlib.suppress(OSError):
                self._reports.touch(0o600)
        self._metrics_size = _size(rank.folder / "metrics.jsonl") if self._is_wanted else None
        self._has_ended = threading.Event()
        self._has_failed = self._has_completed = False
        # Why the run has to fail, if the reports show that it has to.
        self.verdict: str | None = None
        # The script's process waits on this shared byte, since a launch by hand first sets a finished run's seals
        # aside.
        self._is_claiming = mmap.mmap(-1, 1)
        self._is_claiming[0] = self._is_wanted and not rank.is_supervised
        self._thread = threading.Thread(target=self._copy_safely, daemon=True)

    def start(self) -> None:
        if self._is_wanted:
            self._thread.start()

    def wait_for_claim(self) -> None:
        """Wait until the run folder is claimed. Call this in the script's process."""
        while self._is_claiming[0]:
            time.sleep(_POLL_S)

    def finish(self, *, has_failed: bool, has_completed: bool = False) -> None:
        self._has_failed, self._has_completed = has_failed, has_completed
        self._has_ended.set()
        if self._is_wanted:
            self._thread.join()

    def _copy_safely(self) -> None:
        try:
            self._copy()
        except Exception as error:
            text = f"The script's reports cannot be recorded as they come ({error!r}). It goes on."
            with contextlib.suppress(OSError), self._reports.with_name("events.jsonl").open("a") as events:
                events.write(json.dumps({"kind": "warning", "text": text}) + "\n")
        finally:
            self._is_claiming[0] = 0

    def _copy(self) -> None:
        # Under gptlaunch, a script that reports nothing does not pay for the imports.
        if self._rank.is_supervised and not self._wait_for_report():
            return
        self._load_our_package()
        recording = importlib.import_module("launcher.worker.monitoring.script_records")
        folder = recording.RunFolder(self._rank.folder)
        with contextlib.nullcontext() if self._rank.is_supervised else recording.claimed_by_hand(folder):
            records = recording.ScriptRecords(folder, self._metrics_size)
            self._is_claiming[0] = 0
            while not self._has_ended.wait(_POLL_S):
                records.recorder.copy()
                self.verdict = records.recorder.verdict
            records.close(has_failed=self._has_failed, has_completed=self._has_completed)
            self.verdict = records.recorder.verdict
            if self._has_completed and not (self._rank.is_supervised or self.verdict):
                importlib.import_module("launcher.store.run.script_recorder").settle_script(folder, has_completed=True)

    def _wait_for_report(self) -> bool:
        while not _size(self._reports):
            if self._has_ended.wait(_POLL_S):
                return bool(_size(self._reports))
        return True
