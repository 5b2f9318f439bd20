"""Begins to serve the copy, in a rank and in each Python process that its script starts."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ....store.code.saved import SavedCode
from ..children import with_our_site
from .files import FileCovers
from .imports import cover_imports
from .view import ProjectView

if TYPE_CHECKING:
    from ..link import Link

# This holds the run's folder, for the Python processes that the script starts.
VARIABLE = "GPTLAUNCH_CODE"
_RUN_SCRIPT = (
    "import os, runpy, sys; del sys.argv[0]; sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0])); "
    "runpy.run_path(os.path.abspath(sys.argv[0]), run_name='__main__')"
)


def freeze_project(link: "Link") -> bool:
    """Serve the run's copy in a rank's process, and return whether there is one."""
    code, is_supervised = SavedCode.of(link.folder), "GPTLAUNCH_SUPERVISED" in os.environ
    if code is None:
        os.environ.pop(VARIABLE, None)
        return False
    warn = link.warn if is_supervised and link.is_first_rank else _print_on_first_rank
    _serve(ProjectView(code, warn, was_checked=is_supervised))
    os.environ[VARIABLE] = str(link.folder)
    return True


def freeze_in_child() -> None:
    if code := SavedCode.of(Path(os.environ[VARIABLE])):
        view = ProjectView(code, _print_on_first_rank, was_checked=True)
        _serve(view)
        _run_saved_script(view)


def _serve(view: ProjectView) -> None:
    view.code.note_beginning()
    FileCovers(view).install()
    cover_imports(view)
    _reach_children_with_own_paths()


def _run_saved_script(view: ProjectView) -> None:
    """Start again with `runpy` if this process's script was edited, since Python reads that file in native code."""
    script = sys.argv[0]
    if script in ("-c", "-m", "") or not view.copy_of(script, is_read=False):
        return
    options = sys.orig_argv[1 : -len(sys.argv)]
    os.execv(sys.executable, [sys.executable, *options, "-c", _RUN_SCRIPT, *sys.argv])


def _reach_children_with_own_paths() -> None:
    """Keep our `sitecustomize` on the path of a child to which the script gives a PYTHONPATH of its own."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_with_site(process: Any, *given: Any, **named: Any) -> None:
        environment = named.get("env")
        if isinstance(environment, dict) and VARIABLE in environment:
            named["env"] = environment | {"PYTHONPATH": with_our_site(str(environment.get("PYTHONPATH", "")))}
        start(process, *given, **named)

    setattr(subprocess.Popen, "__init__", start_with_site)  # noqa: B010


def _print_on_first_rank(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"gptlaunch: {text}", file=sys.stderr)
