"""Reads documents from a column of a CSV or TSV table."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Literal

from launcher.data.corpus.records import MAX_RECORD_CHARS, Records
from launcher.problems import Refusal

_TITLE_ROWS = 10
_IF_UNQUOTED = "If its quotes are only part of the text, use `gptlaunch prepare --unquoted`."
_DELIMITERS = ",\t;|"
# Excel reads and writes such a first line.
_SEPARATOR_LINE = re.compile(r'"?sep=.\"?\s*')


def _first_rows(head: str, delimiter: str, count: int = 2) -> list[list[str]]:
    lines = (line for line in io.StringIO(head, newline=None) if not _SEPARATOR_LINE.fullmatch(line))
    rows = (row for row in csv.reader(lines, delimiter=delimiter) if any(map(str.strip, row)))
    return list(itertools.islice(rows, count))


def looks_like_table(head: str, records: Records) -> bool:
    """Return whether the text begins as a table that has the wanted field, whatever the file's name."""
    for delimiter in _DELIMITERS:
        rows = _first_rows(head, delimiter)
        if len(rows) == 2 and len(rows[0]) == len(rows[1]) and records.find_field(rows[0]):
            return True
    return False


def _delimiter(head: str, usual: str, records: Records) -> str:
    """Return the delimiter that divides the header into the most columns, of which one is the text."""
    samples = {delimiter: _first_rows(head, delimiter) or [[]] for delimiter in usual + _DELIMITERS}
    fitting = [delimiter for delimiter, rows in samples.items() if records.find_field(rows[0])]
    delimiter = max(fitting or samples, key=lambda delimiter: len(samples[delimiter][0]))
    header, *rows = samples[delimiter]
    if header and not fitting:
        if any(map(records.find_field, _first_rows(head, delimiter, _TITLE_ROWS))):
            raise Refusal(f"{records.place}: the row that names the columns is not the first. Remove those above it.")
        sample = dict.fromkeys(header, "") | dict(zip(header, rows[0] if rows else [], strict=False))
        raise Refusal(f"{records.place}: {records.explain_missing(sample, 'column')} The first row must name them.")
    return delimiter


def delimited_documents(
    text: io.TextIOWrapper, head: str, usual: str, records: Records, *, unquoted: bool
) -> Iterator[str | None]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    delimiter = _delimiter(head, usual, records)
    header: list[str] = []
    column = 0
    for row in _rows(text, delimiter, records, unquoted):
        if not header:
            if name := records.find_field(row):
                header, column = row, row.index(name)
        elif _is_filler(row, header):
            continue
        elif len(row) < len(header) or any(row[len(header) :]):
            cause = f"{len(row)} values for {len(header)} columns. Put a text that holds {delimiter!r} in quotes."
            records.reject("of the wrong width", cause)
        elif delimiter == "\t" and _has_swallowed_rows(row):
            raise Refusal(f"{records.place}: a quote opens here, and takes in what look like rows. {_IF_UNQUOTED}")
        else:
            yield records.text_of_value(row[column])


def _is_filler(row: list[str], header: list[str]) -> bool:
    """Return whether a row is blank or repeats the header, as in files that were joined with cat.

    In a table with a single column, either is a text.
    """
    if len(header) == 1:
        return False
    return not any(map(str.strip, row)) or [row[0].lstrip("\ufeff"), *row[1:]] == header


def _has_swallowed_rows(row: list[str]) -> bool:
    """Return whether a quoted value holds what look like further rows.

    Many tools write TSV without quoting, and a text of theirs may begin with a quote.
    """
    first, *others = "\t".join(row).split("\n")
    return len(row) > 1 and bool(others) and all(line.count("\t") == len(row) - 1 for line in (first, *others))


def _rows(text: io.TextIOWrapper, delimiter: str, records: Records, unquoted: bool) -> Iterator[list[str]]:
    text.reconfigure(newline="")
    quoting: Literal[0, 3] = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(records.lines(text), delimiter=delimiter, quoting=quoting, strict=True)
    records.number = 1
    try:
        for row in reader:
            if any(row):
                yield row
            records.number = reader.line_num + 1
    except csv.Error as error:
        # Nothing tells where the next row begins, so this one cannot be skipped.
        raise Refusal(f"{records.place}: the table is cut short or wrongly quoted ({error}). {_IF_UNQUOTED}") from None
