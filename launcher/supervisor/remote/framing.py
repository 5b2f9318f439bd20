"""Carries the agents' messages as short lines, among whatever else their connection prints.

Slurm cuts a task's line at 1,024 bytes, and mixes the lines of all tasks. So a message of any size travels in pieces,
each of which names its node.
"""

import json
from collections import defaultdict
from typing import Any

# This mark sets our lines apart from login banners and srun's labels.
MARK = "@gptlaunch "
# Quoting can double a piece's length.
_PIECE = 480


def as_lines(node: int, message: dict[str, Any]) -> list[bytes]:
    """Return the lines that carry a message. Each begins with a newline, in case another writer left one open."""
    text = json.dumps(message)
    lines = []
    for start in range(0, len(text), _PIECE):
        is_last = start + _PIECE >= len(text)
        lines.append(f"\n{MARK}{json.dumps([node, is_last, text[start : start + _PIECE]])}\n".encode())
    return lines


class Joiner:
    """Puts the messages of one connection's nodes together again."""

    def __init__(self) -> None:
        self._pieces: defaultdict[int, list[str]] = defaultdict(list)

    def take(self, line: str) -> tuple[int, dict[str, Any] | None]:
        """Return the line's node, and its message if that is now whole. Raise ValueError if the line is not ours."""
        node, is_last, piece = json.loads(line.partition(MARK)[2])
        self._pieces[node].append(piece)
        if not is_last:
            return node, None
        return node, json.loads("".join(self._pieces.pop(node)))
