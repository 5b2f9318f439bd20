"""Keeps a run's settings as they were before a resume, until the script has made a step with the new ones."""

import contextlib
import shutil

from launcher.store.run.folder import RunFolder, rendered_files
from launcher.store.run.status import Status

_BACKUP = ".before-resume"


def _names(run: RunFolder) -> list[str]:
    # job.json comes last, as it does when a launch writes these files.
    return [*rendered_files(), run.script_notes.name, run.offered_job.name, run.job_file.name]


def has_backup(run: RunFolder) -> bool:
    return (run.path / _BACKUP / run.job_file.name).exists()


def leave_backup_sign(run: RunFolder, *, is_there: bool) -> None:
    """Have a node's replica seem to hold a backup, so that the supervisor learns when the first step drops it."""
    drop_backup(run)
    if is_there:
        (run.path / _BACKUP).mkdir()
        (run.path / _BACKUP / run.job_file.name).touch()


def keep_backup(run: RunFolder) -> None:
    """Back up the run's settings. An existing backup stays, since no step has been made after it."""
    backup, draft = run.path / _BACKUP, run.path / f"{_BACKUP}.part"
    if has_backup(run):
        return
    for remains in (backup, draft):
        shutil.rmtree(remains, ignore_errors=True)
    draft.mkdir()
    for name in (*_names(run), run.status_file.name):
        if (run.path / name).exists():
            shutil.copy2(run.path / name, draft / name)
    draft.rename(backup)


def drop_backup(run: RunFolder) -> None:
    # job.json goes first, since a folder without it no longer counts as a backup.
    with contextlib.suppress(OSError):
        (run.path / _BACKUP / run.job_file.name).unlink()
    shutil.rmtree(run.path / _BACKUP, ignore_errors=True)


def restore_backup(run: RunFolder) -> Status | None:
    """Put the backed-up settings back. Return the status that the run had then, or None if there is no backup."""
    backup = run.path / _BACKUP
    if not has_backup(run):
        return None
    status = RunFolder(backup).read_status()
    for name in _names(run):
        if (backup / name).exists():
            (backup / name).replace(run.path / name)
        else:
            (run.path / name).unlink(missing_ok=True)
    drop_backup(run)
    return status
