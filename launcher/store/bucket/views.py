"""Keeps a view: a run folder that shows what a store has, so that whatever reads a run can read one at a URL."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from launcher.problems import Refusal
from launcher.store.bucket import records, restoring
from launcher.store.bucket.documents import encoded, read_document
from launcher.store.bucket.lease import SUBMISSION, Writer, owner_of
from launcher.store.bucket.note import Backlog, StoreNote
from launcher.store.bucket.saves import Catalog, Save, known_saves, newest_resumable
from launcher.store.checkpoints.reader import CheckpointDamage
from launcher.store.files import write_json
from launcher.store.homes import data_home
from launcher.store.objects import Bucket, Progress
from launcher.store.ownership import locked
from launcher.store.retention import remove
from launcher.store.run.folder import RunFolder
from launcher.store.run.status import Status
from launcher.store.scripts.result import MODEL_FILES, WEIGHT_FILES, saved_model

_ONE_CHECKPOINT = re.compile(r"(.+)/checkpoints/(step-\d+)(\.[0-9a-f]+)?")
_WITH_LOGS: set[Path] = set()


def split_checkpoint(url: str) -> tuple[str, str]:
    """Return the URL of a run, and the path within its folder of the checkpoint that `url` may name."""
    found = _ONE_CHECKPOINT.fullmatch(url)
    return (found[1], f"checkpoints/{found[2]}") if found else (url, "")


def short_name(url: str) -> str:
    return f"{url.rpartition('/')[2][:60].lstrip('.')}-{hashlib.sha256(url.encode()).hexdigest()[:6]}"


def usual_view(url: str) -> RunFolder:
    return RunFolder(data_home() / "stores" / short_name(url))


def describe_no_run(bucket: Bucket) -> str:
    if bucket.stat(SUBMISSION):
        return f"The job for {bucket.url} has not begun. `gptlaunch status` says why. If it has ended, submit it anew."
    return f"{bucket.url} holds no run. Name the prefix that --store was given."


def open_view(url: str, run: RunFolder, folders: Collection[str] = ()) -> Writer | None:
    """Make the folder show what the store has now, with the records in `folders`. Return the store's last writer.

    Only the newest of the built-in trainer's checkpoints gets a stub.
    """
    bucket = Bucket(url)
    # The lease is read first: one that is released, or silent, then proves that the status is the last word.
    writer, submission = Writer.newest(bucket), read_document(bucket, SUBMISSION)
    has_run = records.holds_run(bucket)
    if not (has_run or submission):
        raise Refusal(describe_no_run(bucket))
    run.path.mkdir(0o700, parents=True, exist_ok=True)
    with locked(run.path):
        _forget_other_run(bucket, run)
        note = StoreNote(url, "view", [writer.token] if writer else [], writer.backlog if writer else Backlog())
        note.write(run.path)
        if has_run:
            records.fetch_records(bucket, run.path, ("profile", *folders))
            saves = Catalog(bucket, run.path).saves
            newest = newest_resumable(saves)
            # The writer's own word is as old as its last renewal.
            if newest and newest.step >= (note.backlog.saved_step or 0) and newest.step != note.backlog.stored_step:
                note._replace(backlog=Backlog(newest.step, newest.step, written_at=note.backlog.written_at)).write(
                    run.path
                )
            shown = [save for save in saves if save.kind != "step" or save == newest]
            restoring.show_saves(bucket, run, saves, restoring.paths_in_run(run), only=shown)
            if run.read_status().get("saved_step", 0) != (newest.step if newest else 0):
                run.update_status(saved_step=newest.step if newest else 0)
        if submission:
            _show_submission(run, submission, writer, has_run)
    return writer


def _forget_other_run(bucket: Bucket, run: RunFolder) -> None:
    """Empty a view whose prefix has been cleared, and perhaps used again."""
    note, file = StoreNote.of(run.path), run.path / ".stored" / "owner"
    first = owner_of(bucket)
    if note and note.role == "view" and file.exists() and json.loads(file.read_bytes()) not in (None, first):
        for path in run.path.iterdir():
            if path.name not in (run.control.name, "job.yaml"):
                remove(path)
    file.parent.mkdir(exist_ok=True)
    write_json(file, first)


def _show_submission(run: RunFolder, submission: dict[str, object], writer: Writer | None, has_run: bool) -> None:
    """Let the folder name the queue's job, unless a launch from elsewhere has followed it."""
    note = run.submission_note(str(submission["launcher"]))
    is_waiting = (writer.number if writer else 0) == submission["after_writer"]
    if not (is_waiting or (writer and writer.submission and str(submission["name"]) in writer.submission)):
        note.unlink(missing_ok=True)
        return
    run.control.mkdir(exist_ok=True)
    run.logs.mkdir(exist_ok=True)
    note.write_text(str(submission["noted"]))
    if is_waiting:
        if not has_run:
            write_json(run.job_file, submission["job"])
        ending = submission.get("ending") or {"state": "queued", "error": None, "signal": None}
        assert isinstance(ending, dict)
        run.update_status(**ending)


def note_submission(view: RunFolder, launcher: str, name: str, noted: str, writer: Writer | None) -> None:
    """Tell the store of the queue's job that is going to write it, after this `writer`."""
    bucket = Bucket(str(view.read_job().job.store))
    details = {"launcher": launcher, "name": name, "noted": noted, "job": view.read_job().document}
    bucket.write(SUBMISSION, encoded(**details, after_writer=writer.number if writer else 0))
    open_view(bucket.url, view)


def note_early_ending(bucket: Bucket, run: RunFolder, ending: Status) -> None:
    """Tell the store how a queue's job has ended that never came to write it."""
    submission, writer = read_document(bucket, SUBMISSION), Writer.newest(bucket)
    if submission and submission["after_writer"] == (writer.number if writer else 0):
        bucket.write(SUBMISSION, encoded(**submission | {"ending": ending}))
    elif writer and writer.is_released and writer.has_written_from(run.path):
        bucket.write(records.STATUS, run.status_file.read_bytes())


def refresh(view: RunFolder) -> Writer | None:
    """Bring a view up to date, and return the store's last writer."""
    note = StoreNote.of(view.path)
    assert note
    return open_view(note.url, view, [records.LOGS] if view.path in _WITH_LOGS else [])


def include_logs(view: RunFolder) -> None:
    """Fetch the run's logs, now and whenever this process brings the view up to date."""
    _WITH_LOGS.add(view.path)
    refresh(view)


def show_all_checkpoints(bucket: Bucket, run: RunFolder) -> None:
    restoring.show_saves(bucket, run, known_saves(run.path), restoring.paths_in_run(run))


def fetch_result(bucket: Bucket, run: RunFolder, *, with_checkpoint: bool, on_progress: Progress) -> list[str]:
    """Fetch what a script has written, and a checkpoint if it is asked for or is the run's result. Return warnings."""
    saves, path_of, warnings = known_saves(run.path), restoring.paths_in_run(run), []
    records.fetch_records(bucket, run.path, [MODEL_FILES])
    fetched: set[Path] = set()
    for save in (save for save in saves if save.kind == "result"):
        names = [name for name in save.files if path_of(save) / name not in fetched]
        fetched |= {path_of(save) / name for name in names}
        try:
            restoring.fetch_files(
                bucket, save, path_of(save), restoring.lacking(save, path_of(save), names), on_progress
            )
        except CheckpointDamage as fault:
            warnings.append(f"{bucket.url}/{save.prefix} is damaged: {fault}.")
    restoring.point_at_results(run, saves, path_of)
    model = saved_model(run.script_checkpoints())
    for save in (save for save in saves if save.kind == "script"):
        is_result = model is None or model.is_checkpoint or (model.step or 0) < save.step
        if not (is_result or with_checkpoint):
            break
        try:
            restoring.fetch_checkpoint(bucket, run, save, path_of(save), list(save.files), on_progress)
            break
        except CheckpointDamage as fault:
            warnings.append(f"The checkpoint {bucket.url}/{save.prefix} is damaged: {fault}.")
    return warnings


def stored_result(run: RunFolder, url: str) -> str | None:
    """Return the URL of the folder in which the store has the model that a script has saved last."""
    saves: Sequence[Save] = known_saves(run.path)
    with contextlib.suppress(IndexError):
        stored = run.read_script_notes().results[-1][1]
        for save in saves:
            inner = save.seal.get("models", {}).get(stored)
            names = [Path(name) for name in save.files if inner and Path(name).parent == Path(inner)]
            if any(name.match(pattern) for name in names for pattern in WEIGHT_FILES):
                return f"{url}/{os.path.normpath(f'{save.prefix}/{inner}')}"
    return None
