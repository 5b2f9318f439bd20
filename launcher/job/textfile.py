"""Reads the small text files that users write, within limits that keep a refusal quick."""

import json
import re
from pathlib import Path

from launcher.problems import Refusal

MAX_BYTES = 256 * 1024
# This limit is for job files and the files that we write, which grow with a job's sources, hosts and variants.
MAX_STORED_BYTES = 64 * 2**20
MAX_NESTING = 16

_STRINGS_AND_COMMENTS = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|\'[^\'\n]*+\'?|#[^\n]*+')
_DEEP_DOTTED_KEY = re.compile(rf"(?:\.[\w\s-]*+){{{MAX_NESTING}}}")


def read_text_file(path: Path, what: str, limit: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise Refusal(f"Cannot read the {what} {path.absolute()}: {error.strerror}. Check the path.") from None
    if len(content) > limit:
        size = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
        raise Refusal(f"The {what} {path} is larger than the limit of {size}. Is it the right file?")
    try:
        return re.sub(r"\r+\n?", "\n", content.decode(json.detect_encoding(content)))
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise Refusal(f"Line {line} of the {what} {path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def read_small_file(path: Path, what: str, limit: int = MAX_BYTES) -> str:
    """Read a TOML or JSON file. Refuse deep nesting, since their parsers recurse."""
    text = read_text_file(path, what, limit)
    if _nests_too_deep(text):
        raise Refusal(f"The {what} {path} nests deeper than the limit of {MAX_NESTING} levels. Flatten it.")
    return text


def _nests_too_deep(text: str) -> bool:
    structure = _STRINGS_AND_COMMENTS.sub("", text)
    depth = 0
    for bracket in re.findall(r"[][{}]", structure):
        depth = depth + 1 if bracket in "[{" else max(0, depth - 1)
        if depth > MAX_NESTING:
            return True
    return _DEEP_DOTTED_KEY.search(structure) is not None
