"""Reads documents from text files and JSON Lines, as people save them, without holding a file in memory."""

import contextlib
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO

from launcher.data.foreign import HEAD_BYTES, plain_suffix, refuse_if_foreign, refuse_if_table
from launcher.problems import Refusal, brief

BLOCK_CHARS = 2**16
MAX_LINE_CHARS = 2**28
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json", ".jsonlines"}
# Small token ids in 16 bits look like UTF-16, and come out as these.
_CONTROL_CHARACTERS = re.compile(r"[\0-\x08\x0e-\x19]")


class Corpus:
    """A text file is one document; a line of JSON Lines is one document. Each comes as a run of text blocks."""

    def __init__(self, inputs: Sequence[Path], field: str | None = None) -> None:
        """`field` is given only if the user named one."""
        self.field, self._expects_field = field or "text", field is not None
        self.has_read_json = False
        self.files: list[Path] = []
        self.hidden: list[Path] = []
        for path in inputs:
            if not path.exists():
                raise Refusal(f"{path.absolute()} does not exist. Check the path.")
            self._collect(path, set())
        if not self.files:
            raise Refusal(f"There are no files in {', '.join(map(str, inputs))}. Name text or JSON Lines files.")
        self.total_bytes = sum(file.stat().st_size for file in self.files)
        self._finished_bytes = 0
        self._raw: IO[bytes] | None = None

    def _collect(self, path: Path, ancestors: set[Path]) -> None:
        if not path.is_dir():
            if not path.exists():
                raise Refusal(f"{path} is a broken link. Mend or remove it.")
            self.files.append(path)
        elif path.resolve() not in ancestors:
            for name in sorted(os.listdir(path)):
                if name.startswith("."):
                    self.hidden.append(path / name)
                else:
                    self._collect(path / name, ancestors | {path.resolve()})

    @property
    def bytes_read(self) -> int:
        return self._finished_bytes + (self._raw.tell() if self._raw and self._raw.seekable() else 0)

    def documents(self) -> Generator[Iterator[str], None, None]:
        for path in self.files:
            with _reading(path), path.open("rb") as self._raw:
                text, head = _as_text(self._raw, path)
                if _is_json_lines(path, head):
                    self.has_read_json = True
                    yield from (_blocks(document) for document in self._json_documents(text, path))
                else:
                    if self._expects_field:
                        refuse_if_table(path, head, self.field)
                    yield _text_blocks(text, path)
            self._raw = None
            self._finished_bytes += path.stat().st_size

    def check_beginning(self) -> None:
        """Reads enough to refuse a file of the wrong kind."""
        with contextlib.closing(self.documents()) as documents:
            for blocks in itertools.islice(documents, 1):
                next(blocks, None)

    def _json_documents(self, text: IO[str], path: Path) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS), ""), 1):
            if len(line) == MAX_LINE_CHARS:
                raise Refusal(f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARS:,} characters.")
            # Files that were joined with cat have a byte-order mark in mid-stream.
            line = line.strip().lstrip("\ufeff")
            if not line:
                continue
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise Refusal(f"{path}, line {number}: not JSON ({cause}). Write one whole object per line.") from None
            document = record.get(self.field) if isinstance(record, dict) else None
            if not isinstance(document, str):
                raise Refusal(f"{path}, line {number}: {self._explain_missing(record)}")
            _require_unicode(document, path, number, counts_lines=False)
            yield document.replace("\r\n", "\n")

    def _explain_missing(self, record: object) -> str:
        if not isinstance(record, dict):
            return f'a JSON {type(record).__name__}, not an object. Write one {{"{self.field}": "..."}} per line.'
        if self.field in record:
            return f"{self.field!r} is {brief(record[self.field])}, not text. Mend or remove that line."
        texts = {key: value for key, value in record.items() if isinstance(value, str)}
        longest = max(texts, key=lambda key: len(texts[key]), default="NAME")
        return f"no {self.field!r} field among {brief(list(record))}. Use `gptlaunch prepare --field {longest}`."


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise Refusal(f"{path} is cut short or damaged ({error}). Copy it again.") from None
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None


def _as_text(raw: io.BufferedReader, path: Path) -> tuple[IO[str], str]:
    stream = io.BufferedReader(gzip.GzipFile(fileobj=raw), 2**16) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
    head = stream.peek(HEAD_BYTES)
    refuse_if_foreign(path, head)
    encoding = json.detect_encoding(head)
    is_utf_8 = encoding.startswith("utf-8")
    tokens = "If it holds uint16 tokens, give it a name that ends in .bin; otherwise leave it out."
    if b"\0" in head and not _is_wide_text(head, encoding):
        raise Refusal(
            f"{path} is not text: it holds NUL bytes. If it is UTF-16, save it with a byte-order mark. {tokens}"
        )
    if not is_utf_8 and _CONTROL_CHARACTERS.search(head.decode(encoding, "ignore")):
        raise Refusal(f"{path} is not text: it holds small 16-bit numbers. {tokens}")
    # Bad bytes become lone surrogates, which are found later, when their line is known.
    errors = "surrogateescape" if is_utf_8 else "surrogatepass"
    return io.TextIOWrapper(stream, encoding, errors), head.decode(encoding, "ignore")


def _is_wide_text(head: bytes, encoding: str) -> bool:
    """Token ids can begin just as UTF-16 does. Without a byte-order mark, only what is mostly ASCII counts as text."""
    if encoding in ("utf-16", "utf-32"):
        return True
    start = head[:256]
    return encoding.startswith("utf-16") and start.count(0) > len(start) // 4


def _is_json_lines(path: Path, head: str) -> bool:
    suffix = plain_suffix(path)
    return suffix in _JSON_SUFFIXES or (suffix != ".txt" and re.match(r'\s*\{\s*"[^"\n]*"\s*:', head) is not None)


def _blocks(document: str) -> Iterator[str]:
    return (document[start : start + BLOCK_CHARS] for start in range(0, len(document), BLOCK_CHARS))


def _text_blocks(text: IO[str], path: Path) -> Iterator[str]:
    line = 1
    with _reading(path):
        while block := text.read(BLOCK_CHARS):
            _require_unicode(block, path, line, counts_lines=True)
            line += block.count("\n")
            yield block


def _require_unicode(text: str, path: Path, line: int, *, counts_lines: bool) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start) if counts_lines else 0
        raise Refusal(f"{path}, line {line}: not valid UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
