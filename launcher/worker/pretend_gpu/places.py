"""Finds the lines of Python that are at work, outside torch and gptlaunch."""

import functools
import os
import sys
import sysconfig
from types import FrameType
from typing import NamedTuple

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_TRAINER = tuple(OURS + name for name in ("model", "parallel", "optim", "engines"))


class Place(NamedTuple):
    # This is the innermost line, which may be a library's.
    line: str
    # This is the innermost line of the user's own code.
    own_line: str


@functools.cache
def is_plumbing(file: str) -> bool:
    if file.startswith(OURS):
        return not file.startswith(_TRAINER)
    if "-packages/" in file:
        return "-packages/torch/" in file
    return file.startswith(("<", _STANDARD_LIBRARY))


def line_of(frame: FrameType, number: int | None = None) -> str:
    file = frame.f_code.co_filename.rpartition("-packages/")[2]
    return f"{file}:{number or frame.f_lineno}"


def here() -> Place:
    frame: FrameType | None = sys._getframe(1)
    line = ""
    while frame:
        file = frame.f_code.co_filename
        if not is_plumbing(file):
            line = line or line_of(frame)
            if "-packages/" not in file:
                return Place(line, line_of(frame))
        frame = frame.f_back
    return Place(line, "")


def is_for_our_records() -> bool:
    """Return whether the innermost code at work is that with which gptlaunch follows a script."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_plumbing(frame.f_code.co_filename):
        if frame.f_code.co_filename.startswith(OURS + "scripts"):
            return True
        frame = frame.f_back
    return False
