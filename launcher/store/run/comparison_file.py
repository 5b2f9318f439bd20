"""Reads `comparison.json`, which makes a folder of runs a comparison."""

from pathlib import Path
from typing import Any

from launcher.job.sources import parse_json
from launcher.job.textfile import MAX_STORED_BYTES, read_small_file
from launcher.migrations import Format

COMPARISON_FILE = "comparison.json"


def read_comparison(folder: Path) -> dict[str, Any] | None:
    path = folder / COMPARISON_FILE
    if not path.is_file():
        return None
    saved = parse_json(read_small_file(path, "comparison", MAX_STORED_BYTES), path)
    Format.COMPARISON.require(saved.get("format"), path)
    return saved
