"""Lets a rank's parent process notice requests in the run folder, and take its child's Python stack.

`boot.py` loads it by path, so it imports only the standard library.
"""

import _thread
import contextlib
import faulthandler
import json
import os
import select
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

# SIGURG is safe to send, since a process without a handler ignores it.
_NUDGE = signal.SIGURG
_FIRST_RANKS_PAUSE_S = 0.2
# The other ranks poll only in case their node's first rank has ended.
_OTHERS_PAUSE_S = 10.0
_ANSWER_S = 2.0
_END = b"\0"


class ControlWatcher:
    """Polls the run's control folder for requests.

    A thousand ranks share one file server, so each node's first rank watches it, and wakes the others.
    """

    def __init__(self, control: Path, names: list[str]) -> None:
        self._control = control
        self._seen: dict[str, int | None] = dict.fromkeys(names)
        self._watches = os.environ.get("LOCAL_RANK", "0") == "0"
        self._due_at = 0.0
        signal.signal(_NUDGE, self._wake)

    def _wake(self, *_: object) -> None:
        self._due_at = 0.0

    def pass_over(self, name: str) -> None:
        """Skip the request of this name that is already there."""
        self._seen[name] = self._written_at(name)

    def requests(self) -> dict[str, str]:
        """Return the text of each new request, by name."""
        if time.monotonic() < self._due_at:
            return {}
        self._due_at = time.monotonic() + (_FIRST_RANKS_PAUSE_S if self._watches else _OTHERS_PAUSE_S)
        # NFS remembers for up to a minute that a file was not there, unless its folder is opened.
        with contextlib.suppress(OSError):
            os.close(os.open(self._control, os.O_RDONLY))
        found = {}
        for name, seen in self._seen.items():
            if (written_at := self._written_at(name)) not in (None, seen):
                with contextlib.suppress(OSError):
                    found[name] = (self._control / name).read_text()
                    self._seen[name] = written_at
        if found and self._watches:
            _wake_siblings()
        return found

    def _written_at(self, name: str) -> int | None:
        try:
            return (self._control / name).stat().st_mtime_ns
        except OSError:
            return None


def _wake_siblings() -> None:
    with contextlib.suppress(OSError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            if pid != os.getpid() and _state_and_parent(pid)[1] == os.getppid():
                with contextlib.suppress(OSError):
                    os.kill(pid, _NUDGE)


def catches(pid: int, number: int) -> bool:
    """Return whether a process has a handler for a signal."""
    with contextlib.suppress(OSError, IndexError):
        caught = Path(f"/proc/{pid}/status").read_bytes().split(b"\nSigCgt:")[1].split()[0]
        return bool(int(caught, 16) >> (number - 1) & 1)
    return False


def _state_and_parent(pid: int) -> tuple[str, int]:
    try:
        # These fields follow the process's name, which may contain any character.
        state, parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
    except (OSError, ValueError):
        return "", -1
    return state.decode(), int(parent)


class StackLine:
    """Carries stack dumps from the child to its parent over two pipes. Create it before the fork."""

    def __init__(self, childs_ends: Sequence[int] = ()) -> None:
        """Take `childs_ends` in a child that was forked by another process."""
        if childs_ends:
            self._asked, self._answering = childs_ends
        else:
            self._asked, self._asking = os.pipe()
            self._answered, self._answering = os.pipe()
        self.childs_ends = (self._asked, self._answering)

    def serve(self) -> None:
        """Start answering requests for the stack. Call this in the child."""
        faulthandler.register(_NUDGE, self._answering, all_threads=True)
        # `threading` would list this thread among the script's own.
        _thread.start_new_thread(self._answer_each_request, ())

    def _answer_each_request(self) -> None:
        # Signals are for the main thread, whose system calls they have to interrupt.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(OSError):
            while os.read(self._asked, 4096):
                faulthandler.dump_traceback(self._answering, all_threads=True)
                os.write(self._answering, _END)
                _keep_flight_record()

    def report(self, child: int, token: str, path: Path) -> None:
        """Take the child's stack and write it to `path`. Call this in the parent."""
        host = os.environ.get("GPTLAUNCH_HOST") or os.uname().nodename
        answer = {"token": token, "host": host, "text": self._take(child), "state": _state_and_parent(child)[0]}
        draft = path.with_suffix(".part")
        with contextlib.suppress(OSError):
            draft.write_text(json.dumps(answer))
            draft.replace(path)

    def _take(self, child: int) -> str:
        while self._read(0):
            continue
        os.write(self._asking, b"?")
        text = self._read(_ANSWER_S)
        if not text:
            # Native code holds the interpreter's lock. Only then do the frames stand still enough for a signal handler.
            os.kill(child, _NUDGE)
            text = self._read(_ANSWER_S)
        while text and _END not in text and (more := self._read(_ANSWER_S / 2)):
            text += more
        return text.partition(_END)[0].decode(errors="replace")

    def _read(self, seconds: float) -> bytes:
        if select.select([self._answered], [], [], seconds)[0]:
            return os.read(self._answered, 2**16)
        return b""


def _keep_flight_record() -> None:
    """Write torch's flight record where torch itself would.

    torch writes it only once a collective has timed out, which comes later.
    """
    prefix = os.environ.get("TORCH_FR_DUMP_TEMP_FILE")
    bindings = sys.modules.get("torch._C._distributed_c10d")
    dump = getattr(bindings, "_dump_nccl_trace", None) or getattr(bindings, "_dump_fr_trace", None)
    if prefix and dump:
        with contextlib.suppress(Exception):
            Path(prefix + os.environ.get("RANK", "0")).write_bytes(dump())
