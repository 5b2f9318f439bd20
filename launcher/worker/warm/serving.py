"""Waits for requests in a warm process, forks for each, and tells its client how the fork has ended."""

import contextlib
import json
import os
import select
import signal
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from .client import is_own_user

# The supervisor spares the processes of this name between two attempts.
NAME = b"gptlaunch-warm"
_MOST_DESCRIPTORS = 16
_POLL_S = 0.02
_IDLE_POLL_S = 5.0


class Request(NamedTuple):
    connection: socket.socket
    descriptors: list[int]
    target: list[str]
    environment: dict[str, str]
    circumstances: dict[str, Any]
    blocked: list[int]

    def answer(self, **message: Any) -> None:
        _tell(self.connection, **message)

    def close_descriptors(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)


def _tell(connection: socket.socket, **message: Any) -> None:
    with contextlib.suppress(OSError):
        connection.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)


class Counter:
    """Serves at one address. The process ends once that is given up, or the job is, and its forks have ended."""

    def __init__(self, listener: socket.socket, lifeline: int, first: Request | None = None) -> None:
        self._listener: socket.socket | None = listener
        self._lifeline, self._first = lifeline, first
        self._clients: dict[int, socket.socket] = {}

    def serve(self, objection: Callable[[Request], dict[str, str]], note: str | None) -> Request:
        """Return only in a fork, with its request. Without a `note` for the client, the fork answers for itself."""
        while True:
            request, self._first = self._first or self._next_request(), None
            if refusal := objection(request):
                if "change" in refusal:
                    self._stop_listening()
                request.answer(**refusal)
            elif (pid := os.fork()) == 0:
                self._stop_listening()
                for connection in self._clients.values():
                    connection.close()
                return request
            elif note is not None:
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)
                request.answer(pid=pid, note=note)
                self._clients[pid] = request.connection
            request.close_descriptors()
            if request.connection not in self._clients.values():
                request.connection.close()

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None

    def _next_request(self) -> Request:
        while self._reap() or self._listener:
            # Neither the supervisor nor a client writes, so each of these is readable only once it is gone.
            watched: list[Any] = [
                *self._clients.values(),
                *([self._listener, self._lifeline] if self._listener else []),
            ]
            ready = select.select(watched, [], [], _POLL_S if self._clients else _IDLE_POLL_S)[0]
            for pid, connection in self._clients.items():
                if connection in ready:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.kill(pid, signal.SIGKILL)
            if self._lifeline in ready:
                self._stop_listening()
            elif self._listener in ready and self._listener and (request := _receive(self._listener.accept()[0])):
                return request
        os._exit(0)

    def _reap(self) -> bool:
        """Report the forks that have ended, and return whether any client is left."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if connection := self._clients.pop(ended[0], None):
                    with connection:
                        _tell(connection, code=os.waitstatus_to_exitcode(ended[1]))
        return bool(self._clients)


def _receive(connection: socket.socket) -> Request | None:
    descriptors: list[int] = []
    with contextlib.suppress(OSError, ValueError):
        if is_own_user(connection):
            descriptors = socket.recv_fds(connection, 1, _MOST_DESCRIPTORS)[1]
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            with connection.makefile("rb") as lines:
                return Request(connection, descriptors, **json.loads(lines.readline()))
    for descriptor in descriptors:
        os.close(descriptor)
    connection.close()
    return None
