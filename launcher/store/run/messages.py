"""Carries the messages between a running job's ranks, its supervisor and the commands that address it.

They are small files in the run's `.control` folder. None is part of the run's record, and each attempt clears them.
"""

import contextlib
import json
import signal
from pathlib import Path

from launcher.store.files import afresh, read_json_lines, write_whole
from launcher.store.run.events import Event, event_as_json, parse_event
from launcher.store.run.status import ExitRecord


class LiveMessages:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.events = folder / "events.jsonl"
        self.reports = folder / "reports.jsonl"
        self.reports_copied = folder / "reports-copied"
        self.heartbeat = folder / "heartbeat"
        # A rank's parent makes this file once its script has a handler for SIGUSR1.
        self.heeds_warning = folder / "heeds-warning"
        self.peers = folder / "peers"
        self._stop_request = folder / "stop"

    def read_events(self, offset: int = 0) -> tuple[list[Event], int]:
        """Return the events from this offset on, and the offset to go on from."""
        lines, offset = read_json_lines(self.events, offset)
        return [event for event in map(parse_event, lines) if event], offset

    def announce(self, event: Event, *, prints: bool = True) -> None:
        """Send an event to the supervisor, if there is one, and to the rank's log. A failed write is ignored."""
        line = json.dumps(event_as_json(event))
        if prints:
            with contextlib.suppress(OSError):
                print(line, flush=True)
        with contextlib.suppress(OSError), self.events.open("a") as file:
            file.write(line + "\n")

    def request_stop(self, signal_number: int) -> None:
        try:
            write_whole(self._stop_request, str(signal_number).encode())
        except OSError:
            # A full disk still takes an empty file.
            self._stop_request.touch()

    def ask_to_stop(self) -> None:
        """Leave the request of `gptlaunch stop`. It names no signal, and reaches a script as SIGTERM."""
        self._stop_request.touch()

    def was_asked_to_stop(self) -> bool:
        with contextlib.suppress(OSError):
            return not self._stop_request.read_bytes()
        return False

    def stop_requested(self) -> int:
        """Return the number of the signal that asked for a stop, or 0."""
        try:
            return int(afresh(self._stop_request).read_bytes() or signal.SIGTERM)
        except OSError:
            return 0

    def exit_records(self) -> list[ExitRecord]:
        records = []
        for path in self.folder.glob("exit-*.json"):
            # A record that cannot be read just now is read at the next call.
            with contextlib.suppress(OSError, ValueError):
                records.append(ExitRecord.from_json(json.loads(path.read_text())))
        return records
