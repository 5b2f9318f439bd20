"""One node's launcher and everything that it starts."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

_DEATH_LIMIT_S = 30


class ProcessTree:
    """The launchers cannot be trusted to end their ranks, so we keep track of them ourselves.

    The command's standard input is a pipe that only we hold. If we are killed, it closes, and the ranks end.
    """

    def __init__(self, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._root = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {}), "GPTLAUNCH_SUPERVISED": "1"},
                # Ctrl-C must reach only us, or the ranks would die before they could save.
                start_new_session=True,
            )
        self._known: set[psutil.Process] = set()
        self._surveyed_at = 0.0

    def poll(self) -> int | None:
        if time.monotonic() - self._surveyed_at > 1:
            self._survey()
        return self._root.poll()

    def _survey(self) -> None:
        self._surveyed_at = time.monotonic()
        self._known = set(filter(_is_alive, self._known))
        if self._root.returncode is None:
            with contextlib.suppress(psutil.Error):
                self._known.update(psutil.Process(self._root.pid).children(recursive=True))

    def end(self) -> None:
        """Returns once they are gone, so that their GPUs and files are free."""
        self._survey()
        if self._root.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._root.pid, signal.SIGKILL)
        for process in self._known:
            # psutil checks that the id still belongs to the same process.
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._root.communicate()
        deadline = time.monotonic() + _DEATH_LIMIT_S
        while any(map(_is_alive, self._known)) and time.monotonic() < deadline:
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
