"""Builds the hint that is appended to the refusal of an unknown flag or key."""

import json
from collections.abc import Callable, Collection

from launcher.job.other_names import Names, meant_by
from launcher.problems import as_flags, did_you_mean, flag


def suggest_flag(word: str, options: Collection[str]) -> str:
    return _hint(meant_by(word, options), _as_flag)


def suggest_key(word: str, options: Collection[str]) -> str:
    return _hint(meant_by(word, options), _as_key)


def _as_flag(row: Names) -> str:
    return flag(row.option) if row.value is None else as_flags({row.option: row.value})


def _as_key(row: Names) -> str:
    return row.option if row.value is None else f"{row.option} = {json.dumps(row.value)}"


def _hint(rows: list[Names], spell: Callable[[Names], str]) -> str:
    if len(rows) == 1 and rows[0].note:
        return f" (did you mean {spell(rows[0])}? {rows[0].note})"
    return did_you_mean([spell(row) for row in rows])
