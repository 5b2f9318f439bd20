"""Keeps a resume or a repeat in its run's working folder, and follows a project that has moved."""

import os
from pathlib import Path

from launcher.job.settings import Settings, Source
from launcher.job.spec import Job
from launcher.preflight.inputs.start import Start
from launcher.problems import Refusal
from launcher.store.code.saved import SavedCode
from launcher.store.run.folder import RunFolder


def in_runs_folder(start: Start, settings: Settings, run: RunFolder, code: SavedCode | None) -> tuple[Start, Settings]:
    """Return the start and the settings with which a script's relative paths mean what they meant in its run.

    `code` is the run's copy, whether or not the job takes it.
    """
    before = run.read_job().job
    is_same_job = start.code or ((code or start.in_place) and settings["script"] == before.script)
    workdir = before.workdir
    if not (is_same_job and workdir):
        return start, settings
    if code and (old := _root_then(code, workdir)) and (root := _root_now(code, old, before, run, settings)) != old:
        start = start.with_warning(f"The run's project was {old}, and {root} takes its place.")
        start = start._replace(code=start.code and code.moved(old, root))
        settings, workdir = _with_paths_moved(settings, old, root), f"{root}{_below(workdir, old)}"
    if before.store and code and _below(workdir, start.code.root if start.code else code.root) is not None:
        # The project is unpacked there as the job starts.
        os.makedirs(workdir, exist_ok=True)
    if "workdir" in settings or not os.path.isdir(workdir):
        return start, settings
    if not (os.path.samefile(workdir, settings["workdir"]) or (before.store and workdir != before.workdir)):
        start = start.with_warning(f"The script runs in the run's working folder, {workdir}. --workdir names another.")
    return start, settings.with_defaults(workdir=workdir)


def _below(path: str, root: str) -> str | None:
    """Return the rest of a path that begins with `root`."""
    real = os.path.realpath(path)
    return real.removeprefix(root) if f"{real}/".startswith(f"{root}/") else None


def _root_then(code: SavedCode, workdir: str) -> str | None:
    # A resume that fails before its first step takes the job's paths back, and not the copy's.
    roots = [code.root, code.moved_from] if code.files else []
    return next((root for root in roots if root and _below(workdir, root) is not None), None)


def _root_now(code: SavedCode, old: str, before: Job, run: RunFolder, settings: Settings) -> str:
    inner, out = _below(before.out, old), os.path.realpath(run.path)
    if inner and out.endswith(inner) and code.is_at(root := out.removesuffix(inner)):
        return root
    if os.path.isdir(old):
        return old
    here = Path(settings["workdir"]).resolve()
    # A store has the project, so it is never taken from a folder that merely has the same names.
    by_content = bool(before.store) and settings["code"] != "current"
    for folder in map(str, (here, *here.parents)):
        if code.is_at(folder, by_content=by_content):
            return folder
    inner = str(_below(str(before.workdir), old))
    if str(here).endswith(inner) and (settings.is_newly_set("workdir") or not any(here.iterdir())):
        return str(here).removesuffix(inner)
    if before.store:
        return str(run.path.resolve() / "project")
    named = f" named {inner[1:]}" if inner else ""
    raise Refusal(f"The run's project {old} is gone. Give this command in its new place, or in an empty folder{named}.")


def _with_paths_moved(settings: Settings, old_root: str, root: str) -> Settings:
    def moved(word: str) -> str:
        key, sign, path = ("", "", word) if word.startswith("/") else word.partition("=")
        rest = _below(path, old_root) if path.startswith("/") else None
        return word if rest is None else f"{key}{sign}{root}{rest}"

    saved = {
        name: settings[name] for name in ("script", "workdir", "code_root", "args") if settings.origin(name) == "saved"
    }
    values = {
        name: moved(value) if isinstance(value, str) else [*map(moved, value)] for name, value in saved.items() if value
    }
    return settings.with_source(Source("the project's new place", "saved", values))
