"""Starts, tracks and ends one node's launcher and every process below it."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

_DEATH_LIMIT_S = 30
_MOST_OPEN_FILES = 2**20
# `worker/warm/` has this variable and this name too.
_WARM_VARIABLE, _WARM_NAME = "GPTLAUNCH_WARM", "gptlaunch-warm"
_REAPER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py")))


def allow_many_open_files() -> None:
    """Raise the limit on open files.

    We hold two for each host, and the launcher of node 0 holds one for each rank. The usual limit is 1,024.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_OPEN_FILES)), hard))


class ProcessTree:
    """Runs a command and tracks its descendants, because the launchers cannot be trusted to end their ranks.

    The tree's root is `reaper.py`, whose standard input is a pipe that only we hold. If we are killed, the pipe closes,
    and the reaper ends the whole tree.
    """

    def __init__(self, command: Sequence[str], log: Path, environment: Mapping[str, str]) -> None:
        allow_many_open_files()
        log.parent.mkdir(parents=True, exist_ok=True)
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._report = os.fdopen(reading, "rb", buffering=0)
        # Make the log as private as its folder.
        log.touch(log.parent.stat().st_mode & 0o666)
        with log.open("ab") as output, os.fdopen(writing, "wb"):
            # Earlier attempts wrote to the same log.
            self.log_offset = output.tell()
            self._root = subprocess.Popen(
                [*_REAPER, str(writing), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[writing],
                env={**environment, "GPTLAUNCH_SUPERVISED": "1"},
                # Ctrl-C must reach only us, or the ranks would die before they could save.
                start_new_session=True,
            )
        self._code: int | None = None
        self._known: set[psutil.Process] = set()
        self._surveyed_at = 0.0

    def poll(self) -> int | None:
        """Return the command's exit code, or None while it runs."""
        if time.monotonic() - self._surveyed_at > 1:
            self._survey()
        if self._code is None:
            reported = None if self._report.closed else self._report.read()
            self._code = int(reported) if reported else self._root.poll()
        return self._code

    def memory_bytes(self) -> int:
        """Return the memory that the tree's processes hold of their own, without the files that they have mapped."""
        total = 0
        for process in self._known:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - memory.shared
        return total

    def _survey(self) -> None:
        """Record the tree's live processes, so that they can be found even if someone kills the reaper."""
        self._surveyed_at = time.monotonic()
        self._known = set(filter(_is_alive, self._known))
        if self._root.returncode is None:
            with contextlib.suppress(psutil.Error):
                self._known.update(filter(_is_alive, psutil.Process(self._root.pid).children(recursive=True)))

    def kill(self, *, spares_warm: bool = False) -> bool:
        """Kill the tree's processes, and wait until they are gone, so that their GPUs and files are free.

        Return whether a warm process is left.
        """
        deadline = time.monotonic() + _DEATH_LIMIT_S
        self._survey()
        while time.monotonic() < deadline:
            if not (doomed := [one for one in self._known if not (spares_warm and _is_warm(one))]):
                break
            # Kill the oldest first, so that no launcher outlives a rank and reports that as its failure.
            for process in sorted(doomed, key=psutil.Process.create_time):
                try:
                    # psutil checks that the id still belongs to the same process.
                    process.kill()
                except psutil.NoSuchProcess:
                    continue
                except psutil.AccessDenied:
                    deadline = 0
            time.sleep(0.005)
            self._survey()
        return self._root.poll() is None and any(map(_is_warm, self._known))

    def end(self) -> None:
        self.kill()
        if self._root.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._root.pid, signal.SIGKILL)
        self._root.communicate()
        self._report.close()


class Launchers:
    """Runs one node's launcher for each attempt. The warm processes of an attempt stay for the next."""

    def __init__(self, *, is_warm: bool) -> None:
        self._word = os.urandom(8).hex() if is_warm else ""
        self.tree: ProcessTree | None = None
        # Later ranks are forked by warm processes, and so belong to the trees of earlier attempts.
        self._earlier: list[ProcessTree] = []

    def start(self, command: Sequence[str], log: Path, environment: Mapping[str, str]) -> None:
        variables = {**environment, _WARM_VARIABLE: self._word}
        if not self._word:
            del variables[_WARM_VARIABLE]
        self.tree = ProcessTree(command, log, variables)

    def poll(self) -> int | None:
        """Return the launcher's exit code, or None while it runs."""
        return self.tree.poll() if self.tree else None

    def end_attempt(self) -> None:
        self._end(spares_warm=True)

    def close(self) -> None:
        self._end(spares_warm=False)

    def _end(self, *, spares_warm: bool) -> None:
        trees, self.tree = [*self._earlier, *filter(None, [self.tree])], None
        # A rank takes the end of the newest tree's root for our death, so all the ranks go before any root.
        self._earlier = [tree for tree in trees if tree.kill(spares_warm=spares_warm)]
        for tree in trees:
            if tree not in self._earlier:
                tree.end()


def _is_warm(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        # psutil would guess at the rest of a name this long, from the command line.
        return Path(f"/proc/{process.pid}/comm").read_bytes().strip() == _WARM_NAME.encode()
    return False


def _is_alive(process: psutil.Process) -> bool:
    try:
        # Its last thread is the one that lets go of a GPU.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
