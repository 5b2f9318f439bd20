"""Decides what a script that is only being tried may write to. `confine.py` enforces that."""

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.job.spec import Job
from launcher.problems import Refusal
from launcher.store.files import write_whole

_RULES = ".confinement.json"
_CONFINE = (sys.executable, "-I", "-S", str(Path(__file__).with_name("confine.py")))
_MOST_SEARCHED_BYTES = 2**20
_MOST_FOLDERS = 100
_UNCONFINED = (
    "This kernel cannot keep the script from changing your files: it allows no user namespaces, and has no Landlock "
    "of Linux 6.2 or newer."
)


def confine(job: Job, *, hides_cards: bool, also_writable: Sequence[Path] = ()) -> None:
    """Have all that is started in the job's run folder confined."""
    rules = {
        "writable": [job.out, *map(str, also_writable)],
        "wanted": sorted(set(_named_folders(job)), key=len)[:_MOST_FOLDERS],
        "hides_cards": hides_cards,
        "is_optional": job.force,
    }
    write_whole(Path(job.out, _RULES), json.dumps(rules).encode(), durably=False)


def obstacle(scratch: Path) -> str | None:
    """Return why nothing can be confined on this machine, if that is so."""
    rules = {"writable": [], "wanted": [], "hides_cards": False, "is_optional": False}
    (scratch / _RULES).write_text(json.dumps(rules))
    tried = subprocess.run(confined(scratch, ["true"]), capture_output=True, text=True)
    if tried.stderr:
        return f"The script cannot be kept from changing your files: {tried.stderr.splitlines()[-1]}."
    return _UNCONFINED if tried.returncode else None


def require_confinement(scratch: Path, *, is_forced: bool) -> list[str]:
    """Refuse if nothing can be confined here, or return the warning if the user has insisted."""
    reason = obstacle(scratch)
    if reason and not is_forced:
        raise Refusal(f"{reason} Give --force to run it all the same, after making sure that it overwrites nothing.")
    return [f"{reason} It runs unconfined, because of --force."] if reason else []


def confined(folder: Path, command: Sequence[str]) -> list[str]:
    """Return the command as it has to be started in this run folder."""
    if (folder / _RULES).exists():
        return [*_CONFINE, str(folder / _RULES), *command]
    return list(command)


def _named_folders(job: Job) -> Iterator[str]:
    """Yield the folders of the paths in the job's arguments and variables, in its script, and in the files it names."""
    workdir = job.workdir or os.getcwd()
    words = [job.script or "", *(part for word in (*job.args, *job.env) for part in word.split("="))]
    paths = [os.path.join(workdir, os.path.expanduser(word)) for word in words]
    for path in list(paths):
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(path) and os.path.getsize(path) <= _MOST_SEARCHED_BYTES:
                paths += re.findall(r"(?<![\w/:.}])/[\w.@+-]+(?:/[\w.@+-]+)+", Path(path).read_text(errors="replace"))
    for path in (workdir, *paths):
        folder = next(one for one in (Path(path), *Path(path).parents) if os.path.isdir(one))
        if os.access(folder, os.W_OK) and not str(folder).startswith(("/proc", "/sys", "/dev")):
            yield str(folder)
