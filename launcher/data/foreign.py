"""Tells a file's kind by its first bytes. The wrong kind is refused by name, since any bytes would pass for tokens."""

import re
import struct
from pathlib import Path

from launcher.data.shadows import read_at
from launcher.problems import Refusal

HEAD_BYTES = 4096
NPY = b"\x93NUMPY"
# The type of the tokens, by the number that an llm.c shard begins with.
LLM_C_TYPES = {20240520: "uint16", 20240801: "uint32"}
PARQUET = rb"PAR1[\0-\x1f]"
ARROW = rb"ARROW1\0|\xff\xff\xff\xff...\0[\x10\x14]\0\0\0"
_UNPACK = "Unpack it first."
_CONVERT = "Write its text as JSON Lines, one document a line."
_TO_NPY = "Save its tokens with `numpy.save`."
_PREPARE = "Give it a name that does not end as a token file's does, or run `gptlaunch prepare` on it."


def _starting_with(*numbers: int) -> bytes:
    return b"|".join(re.escape(struct.pack("<i", number)) for number in numbers)


TOKENS_WITH_HEADER = re.compile(NPY + b"|" + _starting_with(*LLM_C_TYPES))
# What a file starts with, what to call it, and what to do.
_NEVER_READ = (
    (rb"\x04\x22\x4d\x18", "an LZ4 file", _UNPACK),
    (rb".{257}ustar(?:  )?\0", "a tar file", _UNPACK),
    (rb"PK\x03\x04", "a zip file, as .xlsx and .npz files and torch's own are too", _UNPACK),
    (rb"%PDF-", "a PDF file", _CONVERT),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb"\x89HDF\r\n", "an HDF5 file", _TO_NPY),
    (rb"LITPKDS", "one of Lit-GPT's packed files", _TO_NPY),
    (rb'...\0{5}\{"', "a safetensors file", _TO_NPY),
    (_starting_with(20240326, 20240328, 20240522), "llm.c's model, tokenizer or test questions", "Name its shards."),
    (rb"version https://git-lfs\.", "only a Git LFS pointer", "Fetch the real file with `git lfs pull`."),
)
_NOT_TOKENS = (
    (rb"\x28\xb5\x2f\xfd", "a zstd file", _UNPACK),
    (rb"BZh[1-9]1AY", "a bzip2 file", _UNPACK),
    (rb"\xfd7zXZ", "an xz file", _UNPACK),
    (rb"\x1f\x8b\x08", "a gzip file", _UNPACK),
    (PARQUET, "a Parquet file", _PREPARE),
    (ARROW, "an Arrow file", _PREPARE),
    *_NEVER_READ,
)
_ANY_NOT_TOKENS = re.compile(b"|".join(pattern for pattern, _, _ in _NOT_TOKENS), re.DOTALL)
_TEXT = re.compile(rb"[\t\n\r -~]{256,}")


def head_of(path: Path) -> bytes:
    return read_at(path, 0, HEAD_BYTES)


def describe_if_no_text(path: Path, head: bytes) -> str | None:
    """Return a message if the file is of a kind that is not read as text. `head` is its start, after any unpacking."""
    for pattern, name, remedy in _NEVER_READ:
        if re.match(pattern, head, re.DOTALL):
            return f"{path} is {name}, which gptlaunch does not read. {remedy}"
    if path.suffix == ".mds":
        return f"{path} is one of Mosaic's .mds shards, which gptlaunch does not read. {_CONVERT}"
    if TOKENS_WITH_HEADER.match(head) or path.suffix in (".npy", ".ds"):
        return f"{path} holds tokens, not text. Give it to --data, without compression."
    return None


def refuse_if_no_tokens(path: Path, head: bytes, *, may_be_bytes: bool) -> None:
    """Refuse a file whose name promises tokens, and whose first bytes show something else."""
    if _ANY_NOT_TOKENS.match(head):
        name, remedy = next(kind[1:] for kind in _NOT_TOKENS if re.match(kind[0], head, re.DOTALL))
        raise Refusal(f"{path} is {name}, which gptlaunch does not read as tokens. {remedy}")
    if not may_be_bytes and _TEXT.fullmatch(head):
        raise Refusal(f"{path} holds text, and its name says tokens. Give it a name that ends in .txt.")
