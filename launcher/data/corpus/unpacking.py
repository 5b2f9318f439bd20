"""Turns a file's bytes, compressed or not, into text."""

import io
import json
import re
from pathlib import Path
from typing import Any

from xopen import xopen

from launcher.problems import Refusal

# Real text shrinks to a tenth at best, and logs to a hundredth.
MOST_SWELLING = 500
SWELLING_ALLOWED_BYTES = 2**24
_READ_BYTES = 2**15
# Small token ids in 16 bits look like UTF-16, and decode to these characters.
_CONTROL_CHARACTERS = re.compile(r"[\0-\x08\x0e-\x19]")


class NotText(Refusal):
    pass


class PackedFile(io.BufferedIOBase):
    """Reads a file as it is stored, little at a time, so that `position` is near to what has been unpacked."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self.position = 0
        # Python takes a damaged bzip2 or xz stream after a whole one for the end, and drops what it has read of it.
        # A last byte that is given out by itself is then left over, and shows that.
        self.holds_back_last_byte = False
        self._last_byte = b""

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> bytes:
        return self._file.peek(size)

    def read(self, size: int | None = -1) -> bytes:
        content = self._file.read(_READ_BYTES if size is None or size < 0 else min(size, _READ_BYTES))
        if self._last_byte:
            content, self._last_byte = self._last_byte, b""
        elif self.holds_back_last_byte and len(content) > 1 and not self._file.peek(1):
            content, self._last_byte = content[:-1], content[-1:]
        self.position += len(content)
        return content


class _UnpackedFile(io.RawIOBase):
    def __init__(self, packed: PackedFile, path: Path) -> None:
        self._packed, self._path, self._size = packed, path, 0
        source: Any = packed
        mark = packed.peek(7)
        # pzstd begins its files with a frame that xopen does not know.
        is_zstd = mark.startswith(b"\x50\x2a\x4d\x18")
        # xopen would take any text that begins with these letters for bzip2.
        is_text = mark.startswith(b"BZh") and not re.match(rb"BZh[1-9](1AY|\x17rE)", mark)
        self._stream = source
        if not is_text:
            self._stream = xopen(source, "rb", threads=0, format="zst" if is_zstd else None)
        packed.holds_back_last_byte = mark.startswith((b"BZh", b"\xfd7zXZ")) and not is_text
        self.is_compressed = self._stream is not source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            content = self._stream.read(len(buffer))
            if not content and self._packed.read(1):
                raise EOFError("more follows the compressed stream")
        except Exception as error:  # Each format has errors of its own.
            if isinstance(error, OSError) and error.errno:
                raise
            raise EOFError(str(error)) from None
        self._size += len(content)
        refuse_if_swollen(self._path, self._size, self._packed.position)
        buffer[: len(content)] = content
        return len(content)


def unpacked(packed: PackedFile, path: Path) -> tuple[io.BufferedReader, bool]:
    """Return the content, and whether it was compressed. Reading raises EOFError where it is cut short or damaged."""
    raw = _UnpackedFile(packed, path)
    return io.BufferedReader(raw, 2**16), raw.is_compressed


def refuse_if_swollen(path: Path, size: int, packed_size: int) -> None:
    if size > max(SWELLING_ALLOWED_BYTES, MOST_SWELLING * packed_size):
        raise Refusal(
            f"{path} unpacks to more than the limit of {MOST_SWELLING} times its size, which no real text does. "
            "If it is what you want, store it without compression."
        )


def as_text(content: io.BufferedReader, head: bytes, path: Path) -> tuple[io.TextIOWrapper, str]:
    """Return the content as a stream of text, and its decoded beginning."""
    encoding = json.detect_encoding(head)
    is_utf_8 = encoding.startswith("utf-8")
    tokens = "If it holds tokens, give it to --data with --token-dtype; otherwise leave it out."
    if b"\0" in head and not _is_wide_text(head, encoding):
        raise NotText(
            f"{path} is not text: it holds NUL bytes. If it is UTF-16, save it with a byte-order mark. {tokens}"
        )
    if not is_utf_8 and _CONTROL_CHARACTERS.search(head.decode(encoding, "ignore")):
        raise NotText(f"{path} is not text: it holds small 16-bit numbers. {tokens}")
    # Bad bytes become lone surrogates, which are found later, when their line is known.
    errors = "surrogateescape" if is_utf_8 else "surrogatepass"
    return io.TextIOWrapper(content, encoding, errors), head.decode(encoding, "ignore")


def _is_wide_text(head: bytes, encoding: str) -> bool:
    """Return whether content with NUL bytes is UTF-16 or UTF-32 text.

    Token ids can begin just as UTF-16 does. Without a byte-order mark, only what is mostly ASCII counts as text.
    """
    if encoding in ("utf-16", "utf-32"):
        return True
    start = head[:256]
    return encoding.startswith("utf-16") and start.count(0) > len(start) // 4
