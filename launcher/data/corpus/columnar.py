"""Reads documents from a column of a Parquet or Arrow file."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa

from launcher.data.corpus.records import Records
from launcher.data.corpus.unpacking import refuse_if_swollen
from launcher.problems import Refusal, brief

_BATCH_BYTES = 2**21
# A batch has few rows, since a dictionary can give every row the same long text.
_BATCH_ROWS = 32
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# These bytes show two files joined: one ends with its index's length and its mark, and the next begins with the mark.
_PARQUET_JOIN = b"\0PAR1PAR1"
_FEATHER_JOIN = b"\0ARROW1ARROW1\0\0"
_TEXT_TYPES = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null")
# It is called with the share of the file that has been read.
Progress = Callable[[float], None]


def parquet_documents(file: IO[bytes], records: Records, progress: Progress) -> Iterator[str | None]:
    from pyarrow import parquet

    with _reading(records):
        # Without a buffer, a whole row group's column would be read at once.
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        name = _column(table.schema_arrow, records, lambda: next(table.iter_batches(1), None))
        described = table.metadata
        _refuse_if_joined(file, _PARQUET_JOIN, range(_unaccounted_bytes(file, described)), records)
        size = sum(described.row_group(group).total_byte_size for group in range(described.num_row_groups))
        rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * described.num_rows // max(1, size))
        texts = _Texts(file, name, records)
        refuse_if_swollen(records.path, size, texts.file_size)
        for batch in table.iter_batches(rows, columns=[name], use_threads=False):
            for text in texts.of(batch):
                progress(records.number / described.num_rows)
                yield text


def _unaccounted_bytes(file: IO[bytes], described: Any) -> int:
    """Return how many bytes a Parquet file's index leaves out. A join lies within that many bytes of the start."""
    groups = map(described.row_group, range(described.num_row_groups))
    columns = (group.column(number) for group in groups for number in range(group.num_columns))
    accounted_for = described.serialized_size + sum(column.total_compressed_size for column in columns)
    return int(os.fstat(file.fileno()).st_size - accounted_for)


def _refuse_if_joined(file: IO[bytes], join: bytes, places: range, records: Records) -> None:
    """Refuse several files that were joined end to end, since the last one's index would be taken for the first's."""
    for start in places[::_BATCH_BYTES]:
        if join in os.pread(file.fileno(), _BATCH_BYTES + len(join), start):
            raise _joined(records)


def _joined(records: Records) -> Refusal:
    return Refusal(f"{records.path} holds several files end to end, which this format does not allow. Name each one.")


def arrow_documents(file: IO[bytes], records: Records, progress: Progress) -> Iterator[str | None]:
    """Yield the texts of an Arrow stream, as Hugging Face writes it, or of a Feather file, as pandas does."""
    is_stream = os.pread(file.fileno(), 6, 0) != b"ARROW1"
    with _reading(records):
        if is_stream:
            # Without this check, a stream that is cut between two batches would seem whole.
            if os.pread(file.fileno(), 8, os.fstat(file.fileno()).st_size - 8) != _END_OF_STREAM:
                raise EOFError("it lacks the mark that Arrow writes on closing a stream")
            reader = pa.ipc.open_stream(file)
            batches = iter(reader)
        else:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        texts = _Texts(file, _column(reader.schema, records, lambda: next(batches, None)), records)
        share = 0.0
        for batch in batches:
            # Arrow trusts a file's offsets unless it is told to check them.
            batch.validate()
            before, share = share, file.tell() / texts.file_size
            for row, text in enumerate(texts.of(batch), 1):
                progress(before + (share - before) * row / batch.num_rows)
                yield text
        if not is_stream:
            last_batch_end = file.tell() if reader.num_record_batches else 0
            _refuse_if_joined(file, _FEATHER_JOIN, range(last_batch_end, texts.file_size), records)
        elif file.tell() < texts.file_size:
            raise _joined(records)


@contextlib.contextmanager
def _reading(records: Records) -> Iterator[None]:
    records.unit = "row"
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise EOFError(str(error).strip().partition("\n")[0].rstrip(".")) from None


def _column(schema: Any, records: Records, first_batch: Callable[[], Any]) -> str:
    name = records.find_field(schema.names)
    if name is None:
        batch = first_batch()
        sample = batch.slice(0, 1).to_pylist()[0] if batch else dict.fromkeys(schema.names, "")
        raise Refusal(f"{records.place}: {records.explain_missing(sample, 'column')}")
    kind = schema.field(name).type
    if str(kind.value_type if pa.types.is_dictionary(kind) else kind) not in _TEXT_TYPES:
        records.refuse_if_chat([name])
        raise Refusal(f"{records.place}: the column {name!r} holds {brief(str(kind))}, not text. Give another --field.")
    return name


class _Texts:
    def __init__(self, file: IO[bytes], name: str, records: Records) -> None:
        self.file_size = os.fstat(file.fileno()).st_size
        self._name, self._records, self._size = name, records, 0

    def of(self, batch: Any) -> Iterator[str | None]:
        records, column = self._records, batch.column(self._name)
        for start in range(0, len(column), _BATCH_ROWS):
            # The rows are read as bytes, so that one in a wrong encoding is found by its number.
            values = column.slice(start, _BATCH_ROWS).cast(pa.large_binary())
            values.validate(full=True)
            self._size += values.nbytes
            refuse_if_swollen(records.path, self._size, self.file_size)
            for value in values.to_pylist():
                records.number += 1
                yield records.text_of_value(None if value is None else value.decode(errors="surrogateescape"))
