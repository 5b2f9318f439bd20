"""Writing files so that readers see them whole or not at all."""

import errno
import itertools
import json
import os
from pathlib import Path
from typing import Any

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def reason(error: OSError) -> str:
    """Libraries raise errors that have only a message."""
    return error.strerror or str(error)


def first_free(folder: Path, prefix: str = "") -> Path:
    """PREFIX1, PREFIX2, ...: the first that is not there."""
    numbered = (folder / f"{prefix}{number}" for number in itertools.count(1))
    return next(path for path in numbered if not os.path.lexists(path))


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_whole(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        write_durably(draft, content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, document: Any) -> None:
    write_whole(path, (json.dumps(document, indent=2) + "\n").encode())


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def parse_json_line(line: bytes) -> dict[str, Any] | None:
    """None for what is not a JSON object. A crash can leave NULs in place of lines, with a whole line after them."""
    try:
        record = json.loads(line.rpartition(b"\0")[2])
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def read_json_lines(path: Path, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
    """The whole lines after `offset` of a file that is still growing, and the offset to go on from."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            content = file.read()
    except FileNotFoundError:
        return [], offset
    finished = content[: content.rfind(b"\n") + 1]
    records = [parse_json_line(line) for line in finished.splitlines()]
    return [record for record in records if record is not None], offset + len(finished)
