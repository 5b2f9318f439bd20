"""Runs a command that must outlive the link, and at most once. Any link can follow its journal of messages."""

import contextlib
import os
import shutil
import signal
import time
from collections.abc import Callable

from launcher.problems import Failure
from launcher.remote.far_end.commands import Command, forked
from launcher.store.files import afresh, read_json_lines
from launcher.store.homes import data_home
from launcher.wire import Wire, encoded

_BEAT_S = 2
# The next link may reach another login node, so only the journal's time tells whether it is still being written.
_SILENCE_S = 90
_KEPT_S = 30 * 86400


class Journal:
    def __init__(self, ticket: str) -> None:
        self._folder = data_home() / "commands" / ticket
        self._file = self._folder / "journal.jsonl"

    def holds_earlier_try(self) -> bool:
        """Return whether the command was started before. One that failed without starting anything does not count."""
        messages = read_json_lines(self._file)[0]
        kinds = {message["kind"] for message in messages}
        if "exit" in kinds and messages[-1]["code"] and "under way" not in kinds:
            self.remove()
        return afresh(self._folder).exists()

    def start(self, work: Callable[[], int], held: int) -> None:
        """Start the command, unless another link just has. Only the command keeps the descriptor `held`."""
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        for other in self._folder.parent.iterdir():
            with contextlib.suppress(OSError):
                if time.time() - (other / self._file.name).stat().st_mtime > _KEPT_S:
                    shutil.rmtree(other)
        with contextlib.suppress(FileExistsError):
            self._folder.mkdir()
            self._file.touch()
            forked(lambda: self._keep(work, held))
        os.close(held)

    def _keep(self, work: Callable[[], int], held: int) -> int:
        command, beat_at = Command(work), 0.0
        os.close(held)
        for message in command.messages():
            # A full disk must not hold the job up.
            with contextlib.suppress(OSError):
                if message:
                    with self._file.open("ab") as file:
                        file.write(encoded(message))
                elif time.monotonic() - beat_at > _BEAT_S:
                    os.utime(self._file)
                    beat_at = time.monotonic()
                for request in () if message else self._folder.glob("interrupt-*"):
                    request.unlink()
                    os.kill(command.pid, signal.SIGINT)
        return 0

    def follow(self, wire: Wire) -> None:
        offset, pause_s = 0, 0.0
        stamp, changed_at = None, time.monotonic()
        while True:
            if wire.has_more(pause_s):
                if wire.receive()["kind"] == "heard":
                    self.remove()
                    return
                (self._folder / f"interrupt-{time.time_ns()}").touch()
            messages, offset = read_json_lines(self._file, offset)
            wire.write(b"".join(map(encoded, messages)))
            pause_s = 0.002 if messages else min(0.1, pause_s * 1.1 + 0.001)
            with contextlib.suppress(OSError):
                if stamp != (stamp := self._file.stat().st_mtime_ns):
                    changed_at = time.monotonic()
            if time.monotonic() - changed_at > _SILENCE_S:
                self.remove()
                raise Failure(
                    "The command was killed, or its disk is full. `gptlaunch list` shows what it has started."
                )

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
