"""Finds the text in a record, and keeps count of the records that have none."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from launcher.problems import Refusal, brief
from launcher.units import counted

MAX_RECORD_CHARS = 2**28
NOT_UNICODE = "not valid UTF-8 or UTF-16 text. Save the file as UTF-8."
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_FINE_TUNING = "Only plain text can be read here. To fine-tune on chats, use examples/trl_lora_chat.py."


class BadRecords:
    """Counts bad records if they are to be skipped, and otherwise refuses the first one."""

    def __init__(self, *, skips: bool) -> None:
        self.skips = skips
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    @property
    def count(self) -> int:
        return self._counts.total()

    def add(self, kind: str, message: str) -> None:
        """Count or refuse one bad record. `kind` completes the phrase "3 records ..." in the warning."""
        if not self.skips:
            raise Refusal(f"{message} `gptlaunch prepare --skip-bad` leaves such records out.")
        self._counts[kind] += 1
        self._first.setdefault(kind, message)

    def warnings(self) -> Iterator[str]:
        for kind, count in self._counts.most_common():
            yield f"Skipped {counted(count, 'record')} {kind}. The first is {self._first[kind]}"


class Records:
    """Finds the text in the records of one file, and keeps the place for messages."""

    def __init__(self, path: Path, field: str, bad: BadRecords) -> None:
        self.path, self.field, self._bad = path, field, bad
        # The place of the last line, row or record that was begun.
        self.unit, self.number = "line", 0

    @property
    def place(self) -> str:
        return f"{self.path}, {self.unit} {self.number:,}" if self.number else str(self.path)

    def reject(self, kind: str, cause: str) -> None:
        self._bad.add(kind, f"{self.place}: {cause}")

    def lines(self, text: IO[str]) -> Iterator[str]:
        while line := text.readline(MAX_RECORD_CHARS):
            if len(line) == MAX_RECORD_CHARS:
                self.refuse_as_too_long()
            yield line

    def refuse_as_too_long(self) -> None:
        raise Refusal(f"{self.place}: longer than the limit of {MAX_RECORD_CHARS:,} characters. Divide it.")

    def find_field(self, names: Iterable[str]) -> str | None:
        """Return the name that matches the wanted field, or None. The exact spelling wins over another letter case."""
        wanted = self.field.strip().casefold()
        alike = [name for name in names if name.strip().casefold() == wanted]
        found = [name for name in alike if name == self.field] or alike
        if len(found) > 1:
            raise Refusal(f"{self.place}: {brief(found)} could each be the text. Rename one, or spell it in --field.")
        return found[0] if found else None

    def text_of_record(self, record: Mapping[str, object]) -> str | None:
        name = self.field if self.field in record else self.find_field(record)
        if name is None:
            self.reject("without the field", self.explain_missing(record, "field"))
            return None
        return self.text_of_value(record[name])

    def text_of_value(self, value: object) -> str | None:
        """Return the value as a document's text, or None if it is skipped."""
        if isinstance(value, list):
            self.refuse_if_chat([self.field])
        if self.number == 1 and isinstance(value, dict) and "0" in value:
            raise Refusal(f'{self.place}: this is a table by columns. In pandas, write it with orient="records".')
        if not isinstance(value, str):
            shown = "null" if value is None else brief(value)
            self.reject("whose field is not text", f"{self.field!r} is {shown}, not text. Fix or remove it.")
            return None
        try:
            value.encode()
        except UnicodeEncodeError:
            self.reject("in a wrong encoding", NOT_UNICODE)
            return None
        # Looking for one character is many times faster than for two.
        return value.replace("\r\n", "\n") if "\r" in value else value

    def explain_missing(self, sample: Mapping[str, object], noun: str) -> str:
        self.refuse_if_chat(sample)
        texts = {name: value for name, value in sample.items() if name and isinstance(value, str)}
        missing = f"no {self.field!r} {noun} among {brief(list(sample))}."
        if nested := [name for name, value in sample.items() if value and isinstance(value, list) and not texts]:
            return f"{missing} If {nested[0]!r} lists the records, take them out as `jq -c '.{nested[0]}[]'` does."
        if not texts:
            return f"{missing} None of them holds text."
        longest = max(texts, key=lambda name: len(texts[name]))
        if len(longest) > 80:
            return f"{missing} Those seem to be values, and not names."
        return f"{missing} Give --field {shlex.quote(longest)} to `gptlaunch prepare`."

    def refuse_if_chat(self, names: Iterable[str]) -> None:
        for name in names:
            if name.casefold() in _CHAT_FIELDS:
                raise Refusal(f"{self.place}: {name!r} holds a chat. {_FINE_TUNING}")
