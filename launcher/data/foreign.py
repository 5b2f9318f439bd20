"""Kinds of file that we do not read. They are refused by name, since any bytes would pass for tokens."""

import csv
import re
import struct
from pathlib import Path

from launcher.problems import Refusal

HEAD_BYTES = 4096
_UNPACK = "Unpack it to text or JSON Lines; gzip is read as it is."
_CONVERT = "Write its text as JSON Lines, one document a line."
_TO_BIN = "If its ids are below 65,536, write them bare with NumPy's `tokens.astype('uint16').tofile('tokens.bin')`."
_BARE = "If its tokens are uint16, link or copy it to a name that ends in .bin."
_TABLE = f"{_CONVERT} To take the whole file as one document, give it a name that ends in .txt."

# What a file starts with, what to call it, and what to do.
_BY_CONTENT = (
    (rb"\x28\xb5\x2f\xfd", "a zstd file", _UNPACK),
    (rb"BZh[1-9]1AY", "a bzip2 file", _UNPACK),
    (rb"\xfd7zXZ", "an xz file", _UNPACK),
    (rb"\x04\x22\x4d\x18", "an LZ4 file", _UNPACK),
    (rb"\x1f\x8b\x08", "a gzip file", "Unpack it first."),
    (rb".{257}ustar(  )?\0", "a tar file", "Unpack it first."),
    (rb"PK\x03\x04", "a zip file, as .npz files and torch's own are too", _UNPACK),
    (rb"PAR1[\0-\x1f]", "a Parquet file", _CONVERT),
    (rb"ARROW1\0|\xff\xff\xff\xff..\0\0\x10\0\0\0", "an Arrow file", _CONVERT),
    (rb"%PDF-", "a PDF file", _CONVERT),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb"\x89HDF\r\n", "an HDF5 file", _TO_BIN),
    (rb"\x93NUMPY", "a NumPy .npy array", _TO_BIN),
    (rb"LITPKDS", "one of Lit-GPT's packed files", _TO_BIN),
    (rb'...\0{5}\{"', "a safetensors file", _TO_BIN),
    (
        re.escape(struct.pack("<i", 20240520)),
        "an llm.c shard, with a header before its tokens",
        "Cut that off with `tail -c +1025 SHARD > tokens.bin`.",
    ),
    (
        re.escape(struct.pack("<i", 20240801)),
        "an llm.c shard of 32-bit tokens",
        "Prepare its text with `gptlaunch prepare`.",
    ),
    (rb"version https://git-lfs\.", "only a Git LFS pointer", "Fetch the real file with `git lfs pull`."),
)
# These have no mark of their own.
_BY_SUFFIX = {
    ".ds": ("one of datatrove's .ds token files", _BARE),
    ".npy": ("a .npy file of bare tokens, as OLMo writes them", _BARE),
    ".mds": ("one of Mosaic's .mds shards", _CONVERT),
    ".csv": ("a CSV table", _TABLE),
    ".tsv": ("a TSV table", _TABLE),
}


def plain_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def refuse_if_foreign(path: Path, head: bytes) -> None:
    """`head` is the start of the content, after any unpacking."""
    kinds = [(name, remedy) for pattern, name, remedy in _BY_CONTENT if re.match(pattern, head, re.DOTALL)]
    if kind := kinds[0] if kinds else _BY_SUFFIX.get(plain_suffix(path)):
        raise Refusal(f"{path} is {kind[0]}, which gptlaunch does not read. {kind[1]}")


def refuse_if_table(path: Path, head: str, column: str) -> None:
    """For a file of any name in which the user expects a field."""
    for delimiter in ",;\t|":
        rows = list(csv.reader(head.splitlines()[:2], delimiter=delimiter))
        if len(rows) == 2 and column in rows[0] and len(rows[0]) == len(rows[1]):
            raise Refusal(f"{path} is a table with a column {column!r}, which gptlaunch does not read. {_CONVERT}")


def refuse_if_text(path: Path, head: bytes) -> None:
    """For a file whose name promises tokens."""
    if re.fullmatch(rb"[\t\n\r -~]{256,}", head):
        raise Refusal(f"{path} holds text, and its name says tokens. Give it a name that ends in .txt.")
