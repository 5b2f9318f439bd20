"""Reads and writes Megatron's token files, a .bin with its .idx. `prepare` writes this format too."""

import contextlib
import json
import os
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.data.shadows import fetched, read_at
from launcher.migrations import Format
from launcher.problems import Refusal

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
# The index stores lengths as int32, so a longer document becomes several sequences.
_LONGEST_SEQUENCE = 2**30
_BLOCK = 2**18


def beside(prefix: Path, suffix: str) -> Path:
    return prefix.with_name(prefix.name + suffix)


class TokenFile(NamedTuple):
    path: Path
    dtype: str
    tokens: int
    # What `prepare` noted down about its tokenizer; empty for other tools' files.
    notes: dict[str, Any]
    # The size of a header before the tokens.
    offset: int = 0
    # False where --token-dtype, or nanoGPT's custom, had to say what the type is.
    states_type: bool = True
    # The wider type that its first tokens suggest, if it does not state one.
    looks_like: str | None = None
    # The name that another tool has given the tokenizer, perhaps a path on another machine.
    tokenizer_name: str | None = None

    def map(self) -> NDArray[Any]:
        return np.memmap(self.path, self.dtype, "r", self.offset, shape=(self.tokens,))


def open_token_file(prefix: Path) -> TokenFile:
    path, index = beside(prefix, ".bin"), beside(prefix, ".idx")
    if not path.is_file():
        raise Refusal(f"{index} is there, but {path} is missing. Copy both files.")
    size = path.stat().st_size
    if size == 0:
        raise Refusal(f"{path} is empty. Prepare it again.")
    notes = _read_notes(beside(prefix, ".gptlaunch.json"))
    if not index.exists():
        raise Refusal(f"{index} is missing. Copy it beside {path.name}, or prepare the data again.")
    dtype, expected = _read_index(index)
    if size != expected:
        state = "is cut short" if size < expected else "is longer than its index says"
        raise Refusal(f"{path} {state}: it has {size:,} bytes and {index.name} expects {expected:,}. Copy it again.")
    tokens = size // np.dtype(dtype).itemsize
    return TokenFile(path, dtype, tokens, notes if notes.get("tokens") == tokens else {})


def _read_index(index: Path) -> tuple[str, int]:
    """Return the type of the tokens, and the size that the .bin must have."""
    header = read_at(index, 0, _HEADER.size)
    if header.startswith(b"TNTIDX"):
        raise Refusal(f"{index} is Megatron's old TNTIDX index. Prepare the text again with `gptlaunch prepare`.")
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise Refusal(f"{index} is cut short or is not a Megatron index. Copy or prepare it again.")
    _, version, code, sequences, boundaries = _HEADER.unpack(header)
    if version != 1 or code not in _DTYPES:
        raise Refusal(f"{index} has version {version} and type code {code}; version 1 with integer tokens is needed.")
    if index.stat().st_size < _HEADER.size + 12 * sequences + 8 * boundaries:
        raise Refusal(f"{index} is cut short. Copy or prepare it again.")
    if sequences == 0:
        return _DTYPES[code], 0
    (length,) = struct.unpack("<i", read_at(index, _HEADER.size + 4 * (sequences - 1), 4))
    (offset,) = struct.unpack("<q", read_at(index, _HEADER.size + 12 * sequences - 8, 8))
    return _DTYPES[code], offset + length * np.dtype(_DTYPES[code]).itemsize


def _read_notes(path: Path) -> dict[str, Any]:
    try:
        notes = dict(json.loads(fetched(path).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise Refusal(f"{path} is damaged. Remove it and give --tokenizer, or prepare the data again.") from None
    Format.TOKEN_NOTES.require(notes.get("format"), path)
    return notes


class TokenWriter:
    """Streams documents into a .bin and its .idx with flat memory."""

    def __init__(self, prefix: Path, vocab: int) -> None:
        self.dtype = "uint16" if vocab < 65500 else "int32"
        self._type = np.dtype(self.dtype)
        self.documents = self.tokens = 0
        self._prefix = prefix
        self._sequences = self._open_length = 0

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with (
            beside(self._prefix, ".bin").open("wb", 2**20) as self._bin,
            tempfile.TemporaryFile(dir=self._prefix.parent) as self._lengths,
            tempfile.TemporaryFile(dir=self._prefix.parent) as self._boundaries,
        ):
            self._boundaries.write(struct.pack("<q", 0))
            yield
            self._bin.flush()
            os.fsync(self._bin.fileno())
            self._write_index()

    def packed(self, ids: Sequence[int]) -> bytes:
        """Pack ids as bytes. `struct` is twice as fast as an array, and this is `prepare`'s main work per token."""
        return struct.pack(f"<{len(ids)}{self._type.char}", *ids)

    def append(self, tokens: NDArray[Any]) -> None:
        self.append_packed(tokens.astype(self._type, copy=False).tobytes())

    def append_packed(self, packed: bytes) -> None:
        if self._open_length >= _LONGEST_SEQUENCE:
            self._end_sequence()
        count = self._bin.write(packed) // self._type.itemsize
        self._open_length += count
        self.tokens += count

    def end_document(self) -> None:
        self._end_sequence()
        self._boundaries.write(struct.pack("<q", self._sequences))
        self.documents += 1

    def _end_sequence(self) -> None:
        self._lengths.write(struct.pack("<i", self._open_length))
        self._sequences += 1
        self._open_length = 0

    def _write_index(self) -> None:
        code = next(code for code, name in _DTYPES.items() if name == self.dtype)
        with beside(self._prefix, ".idx").open("wb") as index:
            index.write(_HEADER.pack(_MAGIC, 1, code, self._sequences, self.documents + 1))
            index.writelines(_blocks(self._lengths))
            offset = 0
            for block in _blocks(self._lengths):
                sizes = np.frombuffer(block, "<i4").astype("<i8") * self._type.itemsize
                index.write((offset + sizes.cumsum() - sizes).tobytes())
                offset += int(sizes.sum())
            index.writelines(_blocks(self._boundaries))
            index.flush()
            os.fsync(index.fileno())


def _blocks(file: Any) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(_BLOCK), b"")
