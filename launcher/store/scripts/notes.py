"""Defines `script-notes.json`, which keeps what a script has reported about itself beyond one attempt."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...migrations import Format, noted_checkpoints
from ...problems import Refusal
from .seals import Seal

SCRIPT_NOTES = "script-notes.json"


class ScriptNotes(NamedTuple):
    settings: dict[str, Any]
    # Up to 0.3 checkpoints were noted here, oldest first. They now have seals.
    checkpoints: tuple[dict[str, Any], ...] = ()
    # True if `metrics.jsonl` is the script's own file, and not our copy of its reports.
    writes_metrics: bool = False
    # Each has the step at which the script saved a model, its folder, and the mark of its weights. The newest is last.
    results: tuple[tuple[int, str, int], ...] = ()
    # This names the model that the script loaded.
    origin: str | None = None
    # This is the checksum of that model's weights, if they are in a folder.
    origin_checksum: int | None = None

    def to_json(self) -> dict[str, Any]:
        return {"format": Format.SCRIPT_NOTES.version, **self._asdict()}


def total_steps(settings: Mapping[str, Any]) -> int | None:
    steps = settings.get("steps")
    return steps if type(steps) is int and steps > 0 else None


def read_script_notes(run: Path) -> ScriptNotes:
    path = run / SCRIPT_NOTES
    try:
        saved = json.loads(path.read_bytes())
        Format.SCRIPT_NOTES.require(saved["format"], path)
        notes = ScriptNotes(dict(saved["settings"]), noted_checkpoints(saved), bool(saved["writes_metrics"]))
        results = tuple((int(step), str(path), int(mark)) for step, path, mark in saved.get("results", ()))
        return notes._replace(results=results, origin=saved.get("origin"), origin_checksum=saved.get("origin_checksum"))
    except FileNotFoundError:
        return ScriptNotes({})
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise Refusal(f"{path} is not as gptlaunch wrote it. Restore it, or remove it to start over.") from None


def noted_as_seals(run: Path) -> list[Seal]:
    """Return the checkpoints of a run of 0.3, as seals without files."""
    return [
        Seal(one["training"], number, one["step"], Path(os.path.abspath(run / one["path"])), facts=one)
        for number, one in enumerate(read_script_notes(run).checkpoints, 1)
    ]
