"""Lets the nodes of --node-rank and of Kubernetes connect to node 0. Both ends prove that they know the lease's key."""

import contextlib
import functools
import hmac
import os
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Any

from launcher.wire import Wire

_GREETING_S = 10
_NONCE_BYTES = 32
Connection = tuple[Wire, Callable[[], None]]


class Door:
    def __init__(self, on_arrival: Callable[[int, Connection], None]) -> None:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self._listener = socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=4096)
        self.address = {"port": self._listener.getsockname()[1], "key": os.urandom(16).hex()}
        self._on_arrival = on_arrival
        threading.Thread(target=self._accept_all, daemon=True).start()

    def _accept_all(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._admit, args=(self._listener.accept()[0],), daemon=True).start()

    def _admit(self, visitor: socket.socket) -> None:
        try:
            _prove(visitor, self.address["key"], b"first", b"other")
            node = int.from_bytes(_receive(visitor, 4))
        except OSError:
            visitor.close()
            return
        self._on_arrival(node, _connection(visitor))

    def close(self) -> None:
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)


def knock(host: str, address: Mapping[str, Any], node: int) -> Connection:
    """Connect to node 0, or raise an OSError."""
    with contextlib.ExitStack() as on_failure:
        first = on_failure.enter_context(socket.create_connection((host, address["port"]), _GREETING_S))
        _prove(first, address["key"], b"other", b"first")
        first.sendall(node.to_bytes(4))
        on_failure.pop_all()
    return _connection(first)


def _prove(peer: socket.socket, key: str, own_role: bytes, peers_role: bytes) -> None:
    peer.settimeout(_GREETING_S)
    challenge = os.urandom(_NONCE_BYTES)
    peer.sendall(challenge)
    peer.sendall(hmac.digest(key.encode(), own_role + _receive(peer, _NONCE_BYTES), "sha256"))
    expected = hmac.digest(key.encode(), peers_role + challenge, "sha256")
    if not hmac.compare_digest(_receive(peer, len(expected)), expected):
        raise ConnectionRefusedError


def _receive(peer: socket.socket, count: int) -> bytes:
    received = b""
    while len(received) < count:
        if not (more := peer.recv(count - len(received))):
            raise ConnectionResetError
        received += more
    return received


def _connection(peer: socket.socket) -> Connection:
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Wire(peer.fileno(), peer.fileno()), functools.partial(peer.shutdown, socket.SHUT_RDWR)
