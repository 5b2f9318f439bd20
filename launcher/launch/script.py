"""Checks a user's script before it waits in a queue."""

import os
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from launcher.job.problems import Problem
from launcher.job.spec import Job


def check_script_file(job: Job) -> Iterator[Problem]:
    """Neither imports nor runs it."""
    assert job.script is not None
    # Another interpreter has its own packages and its own syntax.
    is_our_python = job.python is None
    if not job.script.startswith("/"):
        package = job.script.partition(".")[0]
        if (
            is_our_python
            and not PathFinder.find_spec(package, [job.workdir or "", *sys.path])
            and not _is_installed(package)
        ):
            yield Problem(f"--script {job.script} is neither a file in {job.workdir} nor a module. Check its name.")
    elif not os.path.isfile(job.script):
        yield Problem(f"--script {job.script} is not a file. Check the path.")
    elif is_our_python:
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(Path(job.script).read_bytes(), job.script, "exec")
        except (SyntaxError, ValueError, OSError) as error:
            yield Problem(f"--script {job.script} cannot be read as Python: {error}. Mend it first.")


def _is_installed(package: str) -> bool:
    """Editable installs are found by other finders than the path's."""
    from importlib.util import find_spec

    return find_spec(package) is not None
