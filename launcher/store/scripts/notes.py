"""`script-notes.json`: what a script has said of itself, and must outlast an attempt."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...problems import Refusal
from .seals import Seal

SCRIPT_NOTES = "script-notes.json"
SCRIPT_NOTES_FORMAT = 1
_STAMPED_BYTES = 2**16


class ScriptNotes(NamedTuple):
    settings: dict[str, Any]
    # Up to 0.3 they were noted here, from the oldest to the newest. They now have seals.
    checkpoints: tuple[dict[str, Any], ...] = ()
    # True if `metrics.jsonl` is the script's own file, and not our copy of its reports.
    writes_metrics: bool = False

    def to_json(self) -> dict[str, Any]:
        return {"format": SCRIPT_NOTES_FORMAT, **self._asdict()}


def total_steps(settings: Mapping[str, Any]) -> int | None:
    steps = settings.get("steps")
    return steps if type(steps) is int and steps > 0 else None


def read_script_notes(run: Path) -> ScriptNotes:
    path = run / SCRIPT_NOTES
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != SCRIPT_NOTES_FORMAT:
            raise Refusal(f"{path} has a format that this gptlaunch does not read. Upgrade gptlaunch.")
        checkpoints = [
            {"training": int(one["training"]), "step": int(one["step"]), "path": os.fspath(one["path"])}
            | {"stamp": one["stamp"]}
            for one in saved["checkpoints"]
        ]
        return ScriptNotes(dict(saved["settings"]), tuple(checkpoints), bool(saved["writes_metrics"]))
    except FileNotFoundError:
        return ScriptNotes({})
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise Refusal(f"{path} is not as gptlaunch wrote it. Restore it, or remove it to start over.") from None


def noted_checkpoints(run: Path) -> list[Seal]:
    """Return the checkpoints of a run of 0.3, as seals without files."""
    return [
        Seal(one["training"], number, one["step"], Path(os.path.abspath(run / one["path"])), facts=one)
        for number, one in enumerate(read_script_notes(run).checkpoints, 1)
    ]


def fault_of_noted(seal: Seal) -> str | None:
    """Return what is wrong with a checkpoint of 0.3. Outside the run, it has a checksum of one file's two ends."""
    if seal.facts.get("stamp") is None:
        return None
    file = seal.path
    if (file / "trainer_state.json").is_file():
        file /= "trainer_state.json"
    elif file.is_dir():
        file = max(filter(Path.is_file, sorted(file.iterdir())), key=lambda part: part.stat().st_size, default=file)
    if not file.is_file():
        return "it is empty"
    with file.open("rb") as content:
        beginning = content.read(_STAMPED_BYTES)
        content.seek(max(0, file.stat().st_size - _STAMPED_BYTES))
        stamp = zlib.crc32(beginning + content.read(_STAMPED_BYTES))
    return None if stamp == seal.facts["stamp"] else "it has changed since it was saved"
