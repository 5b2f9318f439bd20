"""Finds the runs that a job waits for (`--after`), and what they are going to write."""

import contextlib
import glob
import os
from collections.abc import Sequence
from typing import NamedTuple

from launcher.problems import Refusal
from launcher.run_state import RunState, current_state, find_run, public_status, shown_path
from launcher.schedulers.base.submission import Submission
from launcher.store.run.folder import RunFolder


class EarlierRun(NamedTuple):
    folder: RunFolder
    submission: Submission | None

    @property
    def path(self) -> str:
        return os.path.abspath(shown_path(self.folder))


class EarlierRuns(NamedTuple):
    # These have yet to complete.
    pending: Sequence[EarlierRun] = ()
    # These are the folders and prefixes that they write, and those that the runs before them write.
    outputs: Sequence[str] = ()
    # A script may write any path.
    has_script: bool = False

    def may_write(self, path: str | None) -> bool:
        """Return whether what lies at a path, a prefix or a pattern is only known once the runs have completed."""
        if not (path and self.pending):
            return False
        path = os.path.abspath(path)
        for output in self.outputs:
            is_pattern = glob.has_magic(path) and os.path.dirname(path) == os.path.dirname(output)
            if is_pattern or is_within(path, output) or is_within(output, path):
                return True
        return self.has_script and not (glob.glob(f"{glob.escape(path)}*") or glob.glob(path))


def is_within(path: str, output: str) -> bool:
    """Return whether the path is the output, lies in that folder, or is a file of that prefix."""
    return path == output or path.startswith((f"{output}/", f"{output}."))


def find_earlier_runs(paths: Sequence[str], *, may_ask: bool) -> EarlierRuns:
    pending = []
    for path in paths:
        try:
            folder = find_run(path)
        except Refusal:
            raise Refusal(
                f"--after {path} is no run. Name a run's folder, or the --out of a queued `prepare` or `export`."
            ) from None
        state = current_state(folder) if may_ask else RunState(public_status(folder))
        if state.status["state"] == "completed":
            continue
        if may_ask and not state.is_active:
            how = {"failed": "has failed", "interrupted": "was stopped"}.get(state.status["state"], "was not started")
            raise Refusal(f"--after {path} {how}, so the job would never begin. Start or resume that run first.")
        pending.append(EarlierRun(folder, state.submission if state.in_queue else None))
    return _with_outputs(pending)


def _with_outputs(pending: Sequence[EarlierRun]) -> EarlierRuns:
    outputs: list[str] = []
    has_script, waiting = False, [run.folder for run in pending]
    while waiting:
        folder = waiting.pop()
        path = os.path.abspath(shown_path(folder))
        if path in outputs or folder.read_status().get("state") == "completed":
            continue
        saved = folder.read_job()
        outputs += [path, *saved.inputs.script_folders, *saved.job.probe.get("writes", ())]
        if saved.job.checkpoint_dir:
            outputs.append(saved.job.checkpoint_dir)
        has_script |= saved.job.runs_users_script
        with contextlib.suppress(Refusal):
            waiting += map(find_run, saved.job.after)
    return EarlierRuns(pending, outputs, has_script)
