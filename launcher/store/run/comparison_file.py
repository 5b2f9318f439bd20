"""`comparison.json`, which makes a folder of runs a comparison."""

from pathlib import Path
from typing import Any

from launcher.job.sources import parse_json
from launcher.job.textfile import MAX_STORED_BYTES, read_small_file
from launcher.problems import Refusal, brief

COMPARISON_FORMAT = 1
COMPARISON_FILE = "comparison.json"


def read_comparison(folder: Path) -> dict[str, Any] | None:
    path = folder / COMPARISON_FILE
    if not path.is_file():
        return None
    saved = parse_json(read_small_file(path, "comparison", MAX_STORED_BYTES), path)
    if saved.get("format") != COMPARISON_FORMAT:
        found = brief(saved.get("format"))
        raise Refusal(f"{path} has format {found}, and this gptlaunch reads {COMPARISON_FORMAT}. Upgrade it.")
    return saved
