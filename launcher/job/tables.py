"""A job file may group its keys in [tables]. A table's name is only a heading, so the keys are read as one list."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher.job.compat.names import known_elsewhere
from launcher.job.settings import TAKE_TABLES, option_name
from launcher.job.spec import OPTIONS
from launcher.problems import Refusal, brief

_VALIDATION = ("eval", "evaluation", "val", "valid", "validation")


def flattened(document: Mapping[str, Any], path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    tables: dict[str, str] = {}
    faults = []
    for table, key, value in _entries(document, ""):
        name = option_name(key)
        if name in tables:
            faults.append(f"{path} sets {name} twice{_places(tables[name], table)}. Remove one of them.")
        elif doubt := _other_meaning(option_name(table), name):
            faults.append(f"In {path}, {key} under [{table}] {doubt}")
        tables[name] = table
        # Other code looks for these two by name, before the settings are parsed.
        values[name if name in ("env", "preset") else key] = value
    if faults:
        raise Refusal(*faults)
    return values


def _entries(document: Mapping[str, Any], table: str) -> Iterator[tuple[str, str, Any]]:
    for key, value in document.items():
        if isinstance(value, dict) and option_name(key) not in (*TAKE_TABLES, "env"):
            yield from _entries(value, key)
        else:
            yield table, key, value


def _places(first: str, second: str) -> str:
    if first == second:
        return ""
    one, other = (f"under {brief(table)}" if table else "at the top" for table in (first, second))
    return f", {one} and {other}"


def _other_meaning(table: str, name: str) -> str | None:
    """Someone who writes `steps` under [eval] does not mean the job's length."""
    if not table or name not in OPTIONS or table in (name, OPTIONS[name].group):
        return None
    headings = ("eval", "val") if table in _VALIDATION else (table,)
    is_read_as = f"would be read as the job's own {name}, since a table's name is only a heading."
    for longer in (f"{heading}_{name}" for heading in headings):
        if longer in OPTIONS:
            return f"{is_read_as} Write {longer}, or move it to [{OPTIONS[name].group}]."
    if name == "name" and table != "queue" and (table in OPTIONS or table in known_elsewhere()):
        meant = table if table in OPTIONS else known_elsewhere()[table].option
        return f"{is_read_as} Write {meant} = ..., or move it to [{OPTIONS[name].group}]."
    if table in _VALIDATION and name in ("batch", "global_batch", "accum", "seq", "tokens"):
        return f"{is_read_as} Validation has no {name} of its own. Move it to [{OPTIONS[name].group}], or remove it."
    return None
