"""Notes, beside files that a queued command is going to write, which run that is. `--after` can then name the files."""

import contextlib
import json
import os
from pathlib import Path

from launcher.migrations import Format
from launcher.store.files import write_json


def _note_of(output: str) -> Path:
    path = Path(os.path.abspath(output).removesuffix(".bin").removesuffix(".idx"))
    return path.parent / f".{path.name}.run"


def note_writer(output: str, run: str) -> None:
    # The files may be on a volume that this machine does not see.
    with contextlib.suppress(OSError):
        _note_of(output).parent.mkdir(parents=True, exist_ok=True)
        write_json(_note_of(output), {"format": Format.WRITER.version, "run": run})


def writer_of(output: str) -> str | None:
    try:
        note = json.loads(_note_of(output).read_bytes())
        Format.WRITER.require(note["format"], _note_of(output))
        return str(note["run"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def is_written_without_run(output: str) -> bool:
    """Return whether token files or a model lie there that are newer than any run which was to write them."""
    note = _note_of(output)
    stem = note.with_name(note.name[1:].removesuffix(".run"))
    noted_at = note.stat().st_mtime if note.exists() else 0
    signs = (Path(f"{stem}.idx"), stem / "config.json", stem / "adapter_config.json")
    return not (stem / "job.json").exists() and any(sign.exists() and sign.stat().st_mtime > noted_at for sign in signs)
