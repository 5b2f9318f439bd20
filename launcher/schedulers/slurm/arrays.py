"""Joins the batch scripts of runs that ask for the same into job arrays.

An array has a folder with its script, and with a link to each task's run folder under the task's number.
"""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from launcher.schedulers.slurm.job import BATCH_SCRIPT
from launcher.store.run.folder import RunFolder
from launcher.templating import sbatch_word

ARRAY_SCRIPT = "array.sbatch"
_OWN_TO_A_RUN = ("#SBATCH --job-name=", "#SBATCH --output=")


def request_in(script: str) -> tuple[str, ...]:
    """Return the lines of a batch script that other runs must have too, to be in one array with it."""
    lines = script.splitlines()
    asked = [line for line in lines if line.startswith("#SBATCH") and not line.startswith(_OWN_TO_A_RUN)]
    return (lines[0], *asked)


def alike(scripts: Sequence[str]) -> list[list[int]]:
    """Return the scripts' numbers, grouped by their requests."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for number, script in enumerate(scripts):
        groups.setdefault(request_in(script), []).append(number)
    return list(groups.values())


def output_pattern(folder: str, name: str) -> str:
    # Slurm's file name patterns cannot spell a backslash or a control character. The script redirects itself too.
    if re.search(r"[\\\x00-\x1f\x7f]", folder):
        return "/dev/null"
    return f"{folder.replace('%', '%%')}/{name}"


def array_script(first: str, count: int, folder: Path, name: str, most_at_once: int | None) -> str:
    interpreter, *asked = request_in(first)
    throttle = f"%{most_at_once}" if most_at_once else ""
    lines = [interpreter, f"#SBATCH --job-name={sbatch_word(name)}", f"#SBATCH --array=0-{count - 1}{throttle}"]
    lines += [f"#SBATCH --output={sbatch_word(output_pattern(str(folder), '%a/logs/slurm.log'))}", *asked]
    lines += ["", f'. {shlex.quote(str(folder))}/"$SLURM_ARRAY_TASK_ID"/{BATCH_SCRIPT}', ""]
    return "\n".join(lines)


def write_array(folder: Path, script: str, runs: Sequence[RunFolder]) -> Path:
    folder.mkdir()
    for task, run in enumerate(runs):
        (folder / str(task)).symlink_to(os.path.relpath(run.path, folder))
    # A line of --sbatch may hold a secret, in which case the runs' own scripts are private.
    (folder / ARRAY_SCRIPT).touch((runs[0].path / BATCH_SCRIPT).stat().st_mode & 0o777)
    (folder / ARRAY_SCRIPT).write_text(script, errors="surrogateescape")
    return folder / ARRAY_SCRIPT
