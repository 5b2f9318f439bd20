"""Chooses the ranks' interpreter from `--requirements`, and builds its environment before any queue."""

import contextlib
import functools
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import withheld
from launcher.hosts.machine import look_at_interpreter, package_versions
from launcher.job.settings import Settings, Source
from launcher.preflight.request import Purpose
from launcher.problems import Diagnostics, Refusal
from launcher.store.code import sent

if TYPE_CHECKING:
    from launcher.hosts.environments import Environment

_ONLY_ON_PAPER = (Purpose.DRY_RUN, Purpose.PLAN, Purpose.SEARCH)


def with_environment(settings: Settings, purpose: Purpose, *, may_build: bool) -> tuple[Settings, Diagnostics]:
    is_passed_over = {
        "--on": settings["on"] and not sent.received(),
        "--detach": settings["detach"] and settings.setters["detach"].label.startswith(("/dev/fd/", "/dev/stdin")),
    }
    for flag in filter(is_passed_over.get, is_passed_over) if purpose.contacts_hosts else ():
        raise Refusal(f"{flag} applies to the whole command. Give it as a flag, or in a preset or a job file on disk.")
    try:
        settings = _without_rival(settings)
        if settings["requirements"]:
            return _with_requirements(settings, purpose, may_build)
        if sent.received() and not (settings["python"] or settings["image"] or find_spec("torch")):
            return _with_python(settings, _hosts_python()), Diagnostics()
    except Refusal as refusal:
        # Without the environment, the checks of packages would judge another one.
        raise Refusal(*refusal.problems, *settings.problems) from None
    return settings, Diagnostics()


def _without_rival(settings: Settings) -> Settings:
    """Drop a saved job's or a preset's way to the ranks' packages if the user names another."""
    for rival in ("python", "image"):
        if not (settings["requirements"] and settings[rival]):
            continue
        ours, theirs = settings.setters["requirements"], settings.setters[rival]
        if theirs.origin == "saved" and theirs.values.get("requirements") == settings["requirements"]:
            continue
        order = ("saved", "preset", "file", "config", "flags")
        if ours.origin == theirs.origin:
            raise Refusal(f"--requirements builds an environment, and --{rival} names one that exists. Give only one.")
        settings = settings.without(rival if order.index(theirs.origin) < order.index(ours.origin) else "requirements")
    return settings


def _with_requirements(settings: Settings, purpose: Purpose, may_build: bool) -> tuple[Settings, Diagnostics]:
    before = settings["python"]
    # A run keeps its environment as it keeps its code, whatever has become of the file.
    if before and os.path.exists(before) and settings["code"] != "current":
        return settings, Diagnostics(warnings=_changes_passed_over(settings))
    if settings["on"] and purpose is Purpose.DRY_RUN and not os.path.exists(settings["requirements"]):
        return settings, Diagnostics()
    environment = _read(settings["requirements"], settings["workdir"] or os.getcwd())
    warnings = []
    if before and not _is_of(environment, before):
        warnings.append(f"{environment.file} has changed since the run's environment was built, so it gets a new one.")
    if purpose not in _ONLY_ON_PAPER and may_build:
        environment.build(lambda line: print(withheld.printed(line), file=sys.stderr, flush=True))
    elif purpose is Purpose.DRY_RUN and not (settings["on"] or environment.python.exists()):
        warnings.append(f"The environment of {environment.file} is not built yet. A launch or `doctor` builds it.")
    return _with_python(settings, str(environment.python)), Diagnostics(warnings=warnings)


def _is_of(environment: "Environment", python: str) -> bool:
    return Path(python).parts[-3:] == environment.python.parts[-3:]


def _changes_passed_over(settings: Settings) -> list[str]:
    file = settings["requirements"]
    with contextlib.suppress(Refusal):
        if not _is_of(_read(file, settings["workdir"] or os.getcwd()), settings["python"]):
            return [f"{file} has changed, and the run keeps its environment. --code current builds a new one."]
    return []


# A job that waits, and a comparison's later variants, are checked again. They keep what the file said at first.
@functools.cache
def _read(file: str, workdir: str) -> "Environment":
    from launcher.hosts.environments import read_environment

    return read_environment(Path(file), Path(workdir))


def _with_python(settings: Settings, python: str) -> Settings:
    settings = settings.without("python") if "python" in settings else settings
    return settings.with_source(Source("the ranks' environment", "preset", {"python": python}))


def _hosts_python() -> str:
    """Return the `python3` of a host that was reached with --on. The gptlaunch that we have brought has no torch."""
    python = shutil.which("python3")
    with contextlib.suppress(Refusal):
        if python and "torch" in package_versions(look_at_interpreter(python).search_path):
            return python
    raise Refusal(
        "The script needs an environment, and python3 is not one with torch and Python 3.11 or newer. Give "
        "--requirements FILE to build one, or --python PATH to name one."
    )
