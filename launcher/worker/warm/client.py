"""Asks a warm process for a fork, and starts that process if there is none."""

import contextlib
import json
import os
import select
import signal
import socket
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any

# This holds a random word that names the job's warm processes on this node. Without it, every start is cold.
VARIABLE = "GPTLAUNCH_WARM"
LAUNCHER, RANKS = "launcher", "ranks"
TRAINER = "launcher.worker.trainer"
BOOT = (sys.executable, "-u", "-P", os.path.join(os.path.dirname(os.path.dirname(__file__)), "boot.py"))
_CREDENTIALS = struct.Struct("3i")


def can_be_warm(target: Sequence[str]) -> bool:
    return bool(target) and target[0] in ("script", TRAINER)


def require_usual_start() -> None:
    """Refuse if the user has code of their own run as each interpreter starts, since that may depend on the rank."""
    for name in ("sitecustomize", "usercustomize"):
        path = getattr(sys.modules.get(name), "__file__", None)
        if path and not path.startswith(os.path.dirname(os.__file__)):
            raise Cold(f"{path} runs as each Python starts")


def address_of(name: str) -> str:
    # An abstract socket leaves nothing behind, and binding it settles who starts the process.
    return f"\0gptlaunch-{os.environ[VARIABLE]}-{name}"


def own_name() -> str:
    """Return the name of the warm process that has made, for this rank alone, the imports that read its rank."""
    return f"rank-{os.environ.get('LOCAL_RANK')}"


def listen_as(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(address_of(name))
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def circumstances() -> dict[str, Any]:
    """Return what a fork inherits besides its variables, and what would make a cold import find other files."""
    folders = [path for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages")]
    umask = os.umask(0)
    os.umask(umask)
    return {
        "interpreter": [sys.executable, *sys.flags],
        "working folder": os.getcwd(),
        "choice of cores": sorted(os.sched_getaffinity(0)),
        "priority": os.nice(0),
        "umask": umask,
        "set of installed packages": [
            [one.st_dev, one.st_mtime_ns] for one in map(os.stat, filter(os.path.isdir, folders))
        ],
    }


def start(kind: str, target: Sequence[str], environment: Mapping[str, str]) -> None:
    """Start the node's warm process of this kind, unless it has one."""
    with contextlib.suppress(OSError), listen_as(kind) as listener:
        listener.set_inheritable(True)
        command = [*BOOT, "warm", kind, str(listener.fileno()), *target]
        # It has a parent in between, so that it is nobody's sibling or child among the ranks.
        if between := os.fork():
            os.waitpid(between, 0)
            return
        try:
            os.posix_spawn(command[0], command, environment, setsid=True)
        finally:
            os._exit(0)


class Fork:
    """Stands for a process that a warm one has forked for us. It is killed if we end."""

    def __init__(self, connection: socket.socket, pid: int, note: str) -> None:
        self._connection, self.pid, self.note = connection, pid, note

    def poll(self, timeout_s: float | None = 0) -> int | None:
        """Return the exit code, or None while it runs."""
        if not select.select([self._connection], [], [], timeout_s)[0]:
            return None
        # A warm process that is killed takes its forks with it.
        return int(_hear(self._connection).get("code", -signal.SIGKILL))


class Cold(Exception):
    """Says why there is no fork to be had."""


def fork(kind: str, target: Sequence[str], descriptors: Sequence[int]) -> Fork:
    require_usual_start()
    request = {
        "target": target,
        "environment": dict(os.environ),
        "circumstances": circumstances(),
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
    }
    change = ""
    for name in (*([own_name()] if kind == RANKS else []), kind, kind, kind):
        if name == kind:
            start(kind, target, os.environ)
        connection, answer = socket.socket(socket.AF_UNIX), {}
        with contextlib.suppress(OSError):
            connection.connect(address_of(name))
            if is_own_user(connection):
                socket.send_fds(connection, [b" "], descriptors)
                connection.sendall(json.dumps(request).encode() + b"\n")
                answer = _hear(connection)
        if "pid" in answer:
            return Fork(connection, answer["pid"], f"{change}{answer['note']}")
        connection.close()
        if "cold" in answer:
            raise Cold(answer["cold"])
        if "change" in answer:
            change = f"The imports were made again, since {answer['change']} had changed. "
    raise Cold("the warm process has ended, or never fits the rank")


def _hear(connection: socket.socket) -> dict[str, Any]:
    line = b""
    # One byte at a time, since the next message must stay in the socket, where `poll` looks for it.
    with contextlib.suppress(OSError):
        while (byte := connection.recv(1)) not in (b"", b"\n"):
            line += byte
    return dict(json.loads(line or b"{}"))
