"""Tells what kind each file is, and reads its documents."""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from launcher.data.corpus.delimited import delimited_documents, looks_like_table
from launcher.data.corpus.files import (
    COLUMNAR_SUFFIXES,
    DELIMITED_SUFFIXES,
    JSON_SUFFIXES,
    STANDARD_INPUT,
    CorpusFiles,
    plain_suffix,
)
from launcher.data.corpus.json_records import json_documents, looks_like_json
from launcher.data.corpus.records import NOT_UNICODE, BadRecords, Records
from launcher.data.corpus.unpacking import NotText, PackedFile, as_text, unpacked
from launcher.data.foreign import ARROW, HEAD_BYTES, PARQUET, describe_if_no_text
from launcher.problems import Refusal
from launcher.store.run.status import as_time

BLOCK_CHARS = 2**16
Document = Iterator[str]
_MOST_DESCRIBED = 1000


class Corpus:
    """Reads the inputs' documents, each as a run of text blocks. A text file, a record or a row is one document."""

    def __init__(
        self, inputs: Sequence[Path], field: str | None = None, *, skips_bad: bool = False, unquoted: bool = False
    ) -> None:
        """List the files of the inputs. Pass `field` only if the user named one."""
        self.field, self._expects_field = field or "text", field is not None
        self.bad = BadRecords(skips=skips_bad)
        self._unquoted = unquoted
        self._has_read_records = self._has_read_table = False
        with _reading(Records(inputs[0], self.field, self.bad)):
            self._files = CorpusFiles(inputs)
            self._sizes = [_size(path) for path in self._files.paths]
        # 0 if a pipe is among the inputs.
        self.total_bytes = 0 if None in self._sizes else sum(filter(None, self._sizes))
        self._finished_bytes = 0
        self._packed: PackedFile | None = None
        # The progress through a file that is not read from its start to its end.
        self._bytes_by_share = 0

    @property
    def bytes_read(self) -> int:
        if self._bytes_by_share:
            return self._finished_bytes + self._bytes_by_share
        return self._finished_bytes + (self._packed.position if self._packed else 0)

    def described(self) -> dict[str, Any]:
        """Return what was read and how, for the token notes. Call it once the documents have been read."""
        files: list[dict[str, Any]] = []
        for path, size in zip(self._files.paths[:_MOST_DESCRIBED], self._sizes, strict=False):
            if size is None or path == STANDARD_INPUT:
                files.append({"path": str(path), "bytes": None, "changed_at": None})
            else:
                changed_at = as_time(path.stat().st_mtime)
                files.append({"path": str(path.absolute()), "bytes": size, "changed_at": changed_at})
        reading = {"field": self.field if self._has_read_records else None, "unquoted": self._unquoted}
        return {"files": files, "file_count": len(self._sizes), **reading, "skipped": self.bad.count}

    def warnings(self) -> Iterator[str]:
        """Yield the warnings about the inputs. Call it once the documents have been read."""
        if self._expects_field and not self._has_read_records:
            yield "--field has no effect: no input has records or columns, so each file is one document."
        if self._unquoted and not self._has_read_table:
            yield "--unquoted has no effect: no input is a CSV or TSV table."
        yield from self._files.warnings()
        yield from self.bad.warnings()

    def documents(self) -> Generator[Document, None, None]:
        for path, size in zip(self._files.paths, self._sizes, strict=True):
            records = Records(Path("standard input") if path == STANDARD_INPUT else path, self.field, self.bad)
            try:
                with _reading(records), _open(path) as file:
                    yield from self._in_file(file, size, records)
            except NotText as refusal:
                if not self.bad.skips:
                    raise
                self.bad.add("in the form of a file that is not text", f"this: {refusal}")
            self._finished_bytes += size or self.bytes_read - self._finished_bytes
            self._packed, self._bytes_by_share = None, 0

    def _in_file(self, file: io.BufferedReader, size: int | None, records: Records) -> Iterator[Document]:
        path = records.path
        self._packed = PackedFile(file)
        content, is_compressed = unpacked(self._packed, path)
        head, suffix = content.peek(HEAD_BYTES), plain_suffix(path)
        if re.match(PARQUET, head) or re.match(ARROW, head, re.DOTALL):
            with _seekable(file if size and not is_compressed else None, content) as whole:
                yield from self._from_records(self._from_columns(whole, head, size or 0, records))
            return
        if kind := describe_if_no_text(path, head):
            raise NotText(kind)
        if suffix in COLUMNAR_SUFFIXES:
            raise EOFError(f"it does not begin as a {suffix} file does")
        text, beginning = as_text(content, head, path)
        if suffix in DELIMITED_SUFFIXES:
            yield from self._from_table(text, beginning, "\t" if suffix == ".tsv" else ",", records)
        elif suffix in JSON_SUFFIXES or (suffix != ".txt" and looks_like_json(beginning, may_be_array=not suffix)):
            yield from self._from_records(json_documents(text, beginning, records))
        elif (self._expects_field or size is None) and looks_like_table(beginning, records):
            yield from self._from_table(text, beginning, ",", records)
        elif size is None or not self.bad.skips or _is_all_text(records):
            yield _text_blocks(text, records)

    def _from_table(self, text: io.TextIOWrapper, head: str, usual: str, records: Records) -> Iterator[Document]:
        self._has_read_table = True
        return self._from_records(delimited_documents(text, head, usual, records, unquoted=self._unquoted))

    def _from_columns(self, file: IO[bytes], head: bytes, size: int, records: Records) -> Iterator[str | None]:
        from launcher.data.corpus.columnar import arrow_documents, parquet_documents

        def note_progress(share: float) -> None:
            self._bytes_by_share = round(share * size)

        read = parquet_documents if re.match(PARQUET, head) else arrow_documents
        return read(file, records, note_progress)

    def _from_records(self, texts: Iterator[str | None]) -> Iterator[Document]:
        self._has_read_records = True
        return (_blocks(text) for text in texts if text is not None)


def _size(path: Path) -> int | None:
    return path.stat().st_size if path != STANDARD_INPUT and path.is_file() else None


def _open(path: Path) -> io.BufferedReader:
    if path != STANDARD_INPUT:
        return path.open("rb")
    if sys.stdin is None or sys.stdin.isatty():
        raise Refusal("Nothing is piped to standard input. Pipe the text in, or name its files in place of -.")
    return open(sys.stdin.fileno(), "rb", closefd=False)


@contextlib.contextmanager
def _seekable(file: IO[bytes] | None, content: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yield `file` from its start, or without one a temporary copy of `content`. Parquet's index is at its end."""
    with contextlib.ExitStack() as stack:
        if file is None:
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(content, file)
        file.seek(0)
        yield file


@contextlib.contextmanager
def _reading(records: Records) -> Iterator[None]:
    try:
        yield
    except (EOFError, UnicodeError) as error:
        near = f" at or after {records.unit} {records.number:,}" if records.number else ""
        raise Refusal(f"{records.path} is cut short or damaged{near} ({error}). Copy it again.") from None
    except OSError as error:
        raise Refusal(f"Cannot read {error.filename or records.path}: {error.strerror}.") from None


def _blocks(document: str) -> Document:
    if len(document) <= BLOCK_CHARS:
        return iter([document])
    return (document[start : start + BLOCK_CHARS] for start in range(0, len(document), BLOCK_CHARS))


class _NotUnicode(Refusal):
    pass


def _text_blocks(text: IO[str], records: Records) -> Document:
    records.number = 1
    with _reading(records):
        while block := text.read(BLOCK_CHARS):
            try:
                block.encode()
            except UnicodeEncodeError as error:
                records.number += block.count("\n", 0, error.start)
                raise _NotUnicode(f"{records.place}: {NOT_UNICODE}") from None
            records.number += block.count("\n")
            yield block


def _is_all_text(records: Records) -> bool:
    """Return whether the whole file decodes as text. A bad file is skipped whole, so this precedes tokenizing."""
    with records.path.open("rb") as file:
        content, _ = unpacked(PackedFile(file), records.path)
        text, _ = as_text(content, content.peek(HEAD_BYTES), records.path)
        try:
            for _block in _text_blocks(text, records):
                pass
        except _NotUnicode:
            records.reject("in a wrong encoding", NOT_UNICODE)
            return False
    return True
