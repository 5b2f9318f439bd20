"""Reads documents from JSON Lines, or from one JSON array."""

import json
import re
from collections.abc import Iterator
from typing import IO

from launcher.data.corpus.records import MAX_RECORD_CHARS, Records
from launcher.problems import Refusal

_WINDOW_CHARS = 2**16
_NOT_SPACE = re.compile(r"\S")
# Matches an object whose first line is left open, and whose next line is no record of its own.
_INDENTED_OBJECT = re.compile(r'\s*\{([^\n]*[\[{])?[ \t\r]*\n|\s*\{[^\n]*,[ \t\r]*\n\s*"')
_DECODER = json.JSONDecoder(strict=False)


def looks_like_json(head: str, *, may_be_array: bool) -> bool:
    if may_be_array:
        head = head.lstrip().removeprefix("[")
    return re.match(r'\s*\{\s*"[^"\n]*"\s*:', head) is not None


def json_documents(text: IO[str], head: str, records: Records) -> Iterator[str | None]:
    if head.lstrip().startswith("["):
        return _from_array(text, records)
    if _INDENTED_OBJECT.match(head):
        raise Refusal(
            f"{records.place}: one JSON object spans several lines, and gptlaunch reads an array, or one object on "
            "each line. Take its list out, as `jq -c '.data[]'` does, or put each object on one line with `jq -c .`"
        )
    return _from_lines(text, records)


def _from_lines(text: IO[str], records: Records) -> Iterator[str | None]:
    records.number = 1
    for line in records.lines(text):
        # Files that were joined with cat have a byte-order mark in mid-stream.
        if line := line.strip().lstrip("\ufeff"):
            yield _text_of_line(line, records)
        records.number += 1


def _text_of_line(line: str, records: Records) -> str | None:
    try:
        record = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        records.reject("of broken JSON", f"not JSON ({cause}). Write one whole object per line, or one array.")
        return None
    return _text_of(record, records)


def _text_of(record: object, records: Records) -> str | None:
    if isinstance(record, dict):
        return records.text_of_record(record)
    kind = "null" if record is None else type(record).__name__
    records.reject("of another type", f'a JSON {kind}, not an object. Write each as {{"{records.field}": "..."}}.')
    return None


def _from_array(text: IO[str], records: Records) -> Iterator[str | None]:
    """Yield the texts of a JSON array. Python's own decoder takes one item at a time from a window onto the file."""
    records.unit = "record"
    window = _Window(text, records)
    window.take_mark()
    mark = "," if window.next_mark() != "]" else window.take_mark()
    while mark == ",":
        records.number += 1
        item = window.take_item()
        yield records.text_of_value(item) if isinstance(item, str) else _text_of(item, records)
        mark = window.take_mark()
    if mark != "]":
        raise _broken(records, "neither a comma nor a ] follows it")
    if window.next_mark():
        raise _broken(records, "more follows its end")


def _broken(records: Records, cause: str) -> Refusal:
    return Refusal(f"{records.place}: the JSON array is cut short or broken ({cause}). Fix it, or copy it again.")


class _Window:
    def __init__(self, text: IO[str], records: Records) -> None:
        self._text, self._records = text, records
        self._held, self._start = "", 0

    def _widen(self) -> bool:
        """Read more of the file into the window, and return False at its end."""
        rest = self._held[self._start :]
        if len(rest) > MAX_RECORD_CHARS:
            self._records.refuse_as_too_long()
        more = self._text.read(max(_WINDOW_CHARS, len(rest)))
        self._held, self._start = rest + more, 0
        return bool(more)

    def next_mark(self) -> str:
        """Return the next character that is no space, or an empty string at the end of the file."""
        while not (found := _NOT_SPACE.search(self._held, self._start)):
            self._start = len(self._held)
            if not self._widen():
                return ""
        self._start = found.start()
        return found[0]

    def take_mark(self) -> str:
        mark = self.next_mark()
        self._start += 1
        return mark

    def take_item(self) -> object:
        self.next_mark()
        while True:
            try:
                item, end = _DECODER.raw_decode(self._held, self._start)
            except json.JSONDecodeError as error:
                # The window may have cut the item short. Apart from a string, no word of JSON is longer than this.
                may_go_on = error.msg.startswith("Unterminated") or len(self._held) - error.pos < 16
                if not (may_go_on and self._widen()):
                    raise _broken(self._records, error.msg) from None
            except (ValueError, RecursionError):
                raise _broken(self._records, "it is nested too deeply, or holds too long a number") from None
            else:
                self._start = end
                return item
