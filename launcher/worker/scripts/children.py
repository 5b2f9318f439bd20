"""Follows a training that a script starts as another Python process, as `trl sft` does.

Such a process runs our `sitecustomize`. Once it trains, it leaves a note by which the rank's parent sends it the
signals, and learns how it has ended.
"""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from ...store.files import write_whole

# This variable holds the rank's pid, its place in the job, and its note's path.
_VARIABLE = "GPTLAUNCH_RANK"
_PLACE = ("RANK", "WORLD_SIZE", "MASTER_PORT")
_is_child = False


def note_path(control: Path, pid: int) -> Path:
    return control / f"child-{os.environ.get('RANK', '0')}-{pid}.json"


def follow_children(control: Path) -> None:
    """Have our `sitecustomize` follow what trains in a child. Call this in the rank's process."""
    rank = {"pid": os.getpid(), "place": _place(), "note": str(note_path(control, os.getpid()))}
    os.environ[_VARIABLE] = json.dumps(rank)


def with_our_site(python_path: str) -> str:
    """Return a PYTHONPATH under which the Python processes that the script starts run our `sitecustomize`."""
    site = str(Path(__file__).with_name("site"))
    if site in python_path.split(os.pathsep):
        return python_path
    return os.pathsep.join(filter(None, [site, python_path]))


def _place() -> list[str | None]:
    return [os.environ.get(name) for name in _PLACE]


def become_child() -> bool:
    """Mark this process as the rank's child. Return False if it is a rank of a launcher that the script started."""
    global _is_child
    _is_child = bool(json.loads(os.environ[_VARIABLE])["place"] == _place())
    return _is_child


def announce_training() -> None:
    if _is_child:
        note = _write_note()
        if signal.getsignal(signal.SIGUSR1) not in (signal.SIG_DFL, signal.SIG_IGN):
            with contextlib.suppress(OSError):
                note.with_name("heeds-warning").touch()


def end_rank(**ending: Any) -> None:
    """Note how the training has ended, and kill the script that started it, which must not go on regardless."""
    _write_note(**ending)
    sys.stdout.flush()
    if (pid := json.loads(os.environ[_VARIABLE])["pid"]) != os.getpid():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _write_note(**ending: Any) -> Path:
    note = Path(json.loads(os.environ[_VARIABLE])["note"])
    with contextlib.suppress(OSError):
        write_whole(note, json.dumps({"pid": os.getpid(), **ending}).encode(), durably=False)
    return note


def read_note(control: Path, rank_pid: int) -> dict[str, Any]:
    """Return the note of the rank's child. It has a `pid` only while the child is training."""
    try:
        note = dict(json.loads(note_path(control, rank_pid).read_bytes()))
    except (OSError, ValueError):
        return {}
    if len(note) > 1 or not _is_alive(note["pid"]):
        del note["pid"]
    return note


def _is_alive(pid: int) -> bool:
    try:
        stat = Path(f"/proc/{pid}/stat")
        is_zombie = stat.read_bytes().rpartition(b")")[2].split()[0] == b"Z"
        os.kill(pid, 0)
        return not is_zombie
    except OSError:
        return False
