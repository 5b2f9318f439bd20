"""Flattens a job file's [tables]. A table's name is only a heading, so the keys are read as one list."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher.job.options import OPTIONS
from launcher.job.other_names import known_elsewhere
from launcher.job.settings import TAKE_TABLES, option_name
from launcher.problems import Refusal, brief

_VALIDATION = ("eval", "evaluation", "val", "valid", "validation", "test")
# Under these headings, `steps` counts something other than the job's length.
_WITH_OWN_STEPS = {
    *("checkpoint", "checkpoints", "checkpointing", "save", "saving", "log", "logs", "logging", "tracking"),
    *("schedule", "scheduler", "lr_scheduler", "profile", "profiler"),
}
# `name` is the job's name in a queue, and setting it chooses Slurm. Under these headings, that is what is meant.
_OF_A_QUEUE = ("cluster", "slurm", "kubernetes", "k8s", "queue")


def flattened(document: Mapping[str, Any], path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    tables: dict[str, str] = {}
    faults = []
    for headings, key, value in _entries(document, ()):
        name, table = option_name(key), ".".join(headings)
        if name in tables:
            faults.append(f"{path} sets {name} twice{_places(tables[name], table)}. Remove one of them.")
        elif doubt := _doubt([*map(option_name, headings)], name):
            faults.append(f"In {path}, {key} under [{table}] {doubt}")
        tables[name] = table
        # Other code looks for these two by name, before the settings are parsed.
        values[name if name in ("env", "preset") else key] = value
    if faults:
        raise Refusal(*faults)
    return values


def _entries(document: Mapping[str, Any], headings: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    for key, value in document.items():
        if _is_heading(option_name(key), value):
            yield from _entries(value, (*headings, key))
        else:
            yield headings, key, value


def _is_heading(name: str, value: Any) -> bool:
    """Return whether the entry is a table that only groups keys. Any other table is an option's value."""
    return isinstance(value, dict) and name not in (*TAKE_TABLES, "env", "args")


def _places(first: str, second: str) -> str:
    if first == second:
        return ""
    one, other = (f"under {brief(table)}" if table else "at the top" for table in (first, second))
    return f", {one} and {other}"


def _doubt(headings: list[str], name: str) -> str | None:
    if name == "name" and any(heading in _OF_A_QUEUE for heading in headings):
        return None
    doubts = (_other_meaning(heading, name) for heading in reversed(headings))
    return next(filter(None, doubts), None)


def _other_meaning(table: str, name: str) -> str | None:
    """Return the complaint if the table suggests another meaning: `steps` under [eval] is not the job's length."""
    if name not in OPTIONS or table in (name, OPTIONS[name].group):
        return None
    headings = ("eval", "val") if table in _VALIDATION else (table,)
    is_read_as = f"would be read as the job's own {name}, since a table's name is only a heading."
    for longer in (f"{heading}_{name}" for heading in headings):
        if longer in OPTIONS:
            return f"{is_read_as} Write {longer}, or move it to [{OPTIONS[name].group}]."
    if name == "name":
        return f"{is_read_as} {_instead_of_name(table)}"
    if name == "steps" and table in _WITH_OWN_STEPS:
        others = "save_every, log_every, decay_steps or profile"
        return f"{is_read_as} Write {others}, or move it to [{OPTIONS[name].group}]."
    if table in _VALIDATION and name in ("batch", "global_batch", "accum", "seq", "tokens"):
        return f"{is_read_as} Validation has no {name} of its own. Move it to [{OPTIONS[name].group}], or remove it."
    return None


def _instead_of_name(table: str) -> str:
    meant = "out"
    if table in (*OPTIONS, "preset"):
        meant = table
    elif table in known_elsewhere():
        meant = known_elsewhere()[table].option
    return f"Write {meant} = ..., or if you mean the name in a cluster's queue, move it to [cluster]."
