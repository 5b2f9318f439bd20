"""Keeps a resume or a repeat in its run's working folder, and follows a project that has moved."""

import os

from launcher.job.settings import Settings, Source
from launcher.job.spec import Job
from launcher.preflight.inputs.start import Start
from launcher.problems import Refusal
from launcher.store.code.saved import SavedCode


def in_runs_folder(start: Start, settings: Settings, before: Job) -> tuple[Start, Settings]:
    """Return the start and the settings with which a script's relative paths mean what they meant in its run."""
    code, workdir = start.code, before.workdir
    if workdir is None:
        return start, settings
    if code and (gone := _lost_root(code, workdir)):
        root = _root_around(settings["workdir"], workdir, gone)
        start = start.with_warning(f"The run's project {gone} is gone, so {root} takes its place.")
        return start._replace(code=code.moved(gone, root)), _with_paths_moved(settings, gone, root)
    is_same_job = code or (start.in_place and settings["script"] == before.script)
    return start, settings.with_defaults(workdir=workdir) if is_same_job and os.path.isdir(workdir) else settings


def _lost_root(code: SavedCode, workdir: str) -> str | None:
    # A resume that fails before its first step takes the job's paths back, and not the copy's.
    roots = [code.root, code.moved_from] if code.files else []
    return next(
        (root for root in roots if root and _below(workdir, root) is not None and not os.path.isdir(root)), None
    )


def _below(path: str, root: str) -> str | None:
    """Return the rest of a path that begins with `root`."""
    real = os.path.realpath(path)
    return real.removeprefix(root) if f"{real}/".startswith(f"{root}/") else None


def _root_around(workdir: str, old_workdir: str, old_root: str) -> str:
    inner, real = str(_below(old_workdir, old_root)), os.path.realpath(workdir)
    if not real.endswith(inner):
        raise Refusal(
            f"The run's project {old_root} is gone, and it ran in the folder {inner[1:]} of that. "
            f"Give this command in the {inner[1:]} of the project's new place, which may be empty."
        )
    return real.removesuffix(inner)


def _with_paths_moved(settings: Settings, old_root: str, root: str) -> Settings:
    def moved(word: str) -> str:
        key, sign, path = ("", "", word) if word.startswith("/") else word.partition("=")
        rest = _below(path, old_root) if path.startswith("/") else None
        return word if rest is None else f"{key}{sign}{root}{rest}"

    saved = {name: settings[name] for name in ("script", "code_root", "args") if settings.origin(name) == "saved"}
    values = {
        name: moved(value) if isinstance(value, str) else [*map(moved, value)] for name, value in saved.items() if value
    }
    return settings.with_source(Source("the project's new place", "saved", values))
