"""Carries messages over a pair of pipes. Each is a line of JSON, which may announce bytes that follow it.

A host runs this before it has gptlaunch, so it must work in Python 3.6 with the standard library.
"""

import json
import os
import selectors
from typing import Any, Dict

Message = Dict[str, Any]
# Whatever a login prints comes before this.
GREETING = b"\n@gptlaunch is listening\n"
BLOCK_BYTES = 2**20
# A link can die without either end being told. The far end then has to let go of its locks.
PATIENCE_S = 60.0


class LinkLost(Exception):
    pass


def encoded(message: Message, body: bytes = b"") -> bytes:
    return json.dumps(dict(message, bytes=len(body))).encode() + b"\n" + body


class Wire:
    def __init__(self, reading: int, writing: int, patience_s: "float | None" = None) -> None:
        self.reading, self.writing, self.patience_s = reading, writing, patience_s
        self._unread = bytearray()

    def send(self, kind: str, body: bytes = b"", **values: Any) -> None:
        self.write(encoded(dict(values, kind=kind), body))

    def write(self, content: bytes) -> None:
        rest = memoryview(content)
        try:
            while rest:
                rest = rest[os.write(self.writing, rest) :]
        except OSError:
            raise LinkLost from None

    def receive(self) -> Message:
        """Return the next message, with its bytes under the key `body`."""
        message: Message = json.loads(self.read_through(b"\n").decode())
        while len(self._unread) < message["bytes"]:
            self._read_more()
        message["body"] = self._take(message["bytes"])
        return message

    def has_more(self, within_s: float = 0) -> bool:
        return bool(self._unread or self._is_readable(within_s))

    def read_through(self, end: bytes) -> bytes:
        while end not in self._unread:
            self._read_more()
        return self._take(self._unread.index(end) + len(end))

    def _take(self, count: int) -> bytes:
        taken = bytes(self._unread[:count])
        del self._unread[:count]
        return taken

    def _is_readable(self, within_s: "float | None") -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self.reading, selectors.EVENT_READ)
            return bool(selector.select(within_s))

    def _read_more(self) -> None:
        more = os.read(self.reading, BLOCK_BYTES) if self._is_readable(self.patience_s) else b""
        if not more:
            raise LinkLost
        self._unread += more
