"""Reads `comparison.json`, which makes a folder of runs a comparison."""

from pathlib import Path
from typing import Any

from launcher.job.sources import parse_json
from launcher.job.textfile import MAX_STORED_BYTES, read_small_file
from launcher.migrations import Format
from launcher.store.run.mirror import Mirror

COMPARISON_FILE = "comparison.json"


def home_of_comparison(path: Path) -> Path:
    """Return the folder with the comparison's own files. For one that was submitted to a volume, that is a mirror."""
    mirror = Mirror(path).path
    return mirror if not (path / COMPARISON_FILE).is_file() and (mirror / COMPARISON_FILE).is_file() else path


def read_comparison(folder: Path) -> dict[str, Any] | None:
    path = folder / COMPARISON_FILE
    if not path.is_file():
        return None
    saved = parse_json(read_small_file(path, "comparison", MAX_STORED_BYTES), path)
    Format.COMPARISON.require(saved.get("format"), path)
    return saved
