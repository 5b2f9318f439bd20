"""Times whole commands in turn, which spreads any drift of the machine over all of them."""

import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

BIN = Path(sys.executable).parent


def seconds(command: list[str], code: int, folder: str | None) -> float:
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    if done.returncode != code:
        sys.exit(f"{command} ended with {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - began


def medians(commands: Mapping[str, list[str]], rounds: int, folder: str | None = None) -> dict[str, float]:
    """A command whose name ends in "refused" has to exit with 2, and any other with 0."""
    times = [
        {name: seconds(command, 2 * name.endswith("refused"), folder) for name, command in commands.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(turn[name] for turn in times) for name in commands}
