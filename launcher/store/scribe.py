"""Copies a script's reports into the run's metrics and notes. It runs beside rank 0, not inside it."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from launcher.job.secrets import masked_for, masked_settings
from launcher.problems import Refusal
from launcher.store import metrics
from launcher.store.events import Saved, Warned
from launcher.store.files import reason, write_json
from launcher.store.metrics import Record
from launcher.store.reports import Report, ReportReader, SavedCheckpoint
from launcher.store.run_folder import RunFolder
from launcher.store.script_notes import NotedCheckpoint, stamp_of

_SOURCE = "$GPTLAUNCH_METRICS"


class Scribe:
    def __init__(self, folder: RunFolder, metrics_size: int | None, track: Callable[[Record], None]) -> None:
        """`metrics_size` is that of `metrics.jsonl` before the script began; None if there was none."""
        self._folder = folder
        self._job = folder.read_job().job
        self._reader = ReportReader(folder.reports)
        self._notes = folder.read_script_notes()
        self._written_notes = self._notes if folder.script_notes.exists() else None
        self._resumed_step = self._notes.newest.step if self._notes.newest else None
        self._track = track
        self._has_loss = False
        # A scribe before this one may have given them.
        self._warned = {event.text for event in folder.read_events()[0] if isinstance(event, Warned)}
        # The newest step stays here once it is written, since a later line may add to it.
        self._held: list[Record] = []
        self._is_held_written = True
        self._size_before_held = 0
        self._expected_size = metrics_size if self._written_notes else None

    def copy(self, is_final: bool = False) -> None:
        saved = []
        for report in self._reader.read_on(is_final):
            self._warn_of(report)
            if report.settings is not None:
                self._take_settings(report.settings)
            if report.record:
                self._take_record(report.record)
            if report.checkpoint:
                saved.append(self._take_checkpoint(report.checkpoint))
        # The notes come first: without them a restart loses work, and not just a curve.
        if self._write_notes():
            for checkpoint in saved:
                self._folder.announce(Saved(checkpoint.step, checkpoint.path), prints=False)
        self._write_metrics()

    def close(self) -> None:
        self.copy(is_final=True)
        if self._held and not self._has_loss:
            names = [name for name in self._held[-1] if "loss" in name and name != "val_loss"]
            if names:
                self._warn_once(
                    "loss", f'The script reported {names[0]}, and no "loss", which is the one that is shown.'
                )
        if self._is_held_written and self._notes == self._written_notes:
            with contextlib.suppress(OSError):
                self._folder.reports_copied.touch()

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned and text not in self._warned:
            self._folder.announce(Warned(text), prints=False)
        self._warned.add(kind)

    def _warn_of(self, report: Report) -> None:
        if report.warning:
            self._warn_once(report.warning, masked_for(self._job, report.warning, os.environ))
        if report.fault:
            self._warn_once("line", f"A line of {_SOURCE} {report.fault}. Such lines are passed over.")
        if report.not_numbers:
            names = ", ".join(map(ascii, report.not_numbers[:5]))
            self._warn_once("value", f"{_SOURCE} takes only numbers beside the step, so these are left out: {names}.")

    def _take_settings(self, settings: dict[str, Any]) -> None:
        self._notes = self._notes._replace(settings=masked_settings(self._job, settings, os.environ))
        if differing := self._job.program.overridden(self._job, settings):
            text = f"The script's own settings are in effect: {'; '.join(differing)}."
            self._warn_once("settings", f"{text} Change them in the script or in its arguments.")

    def _take_checkpoint(self, saved: SavedCheckpoint) -> NotedCheckpoint:
        path = os.path.abspath(saved.path)
        noted = NotedCheckpoint(saved.training, saved.step, path, stamp_of(path))
        self._notes = self._notes.with_checkpoint(noted)
        return noted

    def _take_record(self, record: Record) -> None:
        step = record["step"]
        self._has_loss |= "loss" in record
        if not self._held:
            # They mark the metrics as ours, and a tracker takes the script's settings from them.
            self._write_notes()
        if self._held and step < self._held[-1]["step"]:
            text = f"{_SOURCE} goes back from step {self._held[-1]['step']} to {step}."
            self._warn_once("order", f"{text} Such lines are passed over: let the steps count on.")
            return
        self._track(dict(record))
        if not self._held and self._owns_metrics():
            self._cut_back(step)
        if self._held and step == self._held[-1]["step"]:
            self._held[-1] |= record
        else:
            self._held.append(record)
        self._is_held_written = False

    def _cut_back(self, first_step: int) -> None:
        """Drops what an earlier attempt made past its checkpoint."""
        path = self._folder.metrics
        try:
            if first_step == self._resumed_step:
                metrics.cut_back(path, first_step)
                last = metrics.last_record(path)
                self._held = [last] if last and last["step"] == first_step else []
            metrics.cut_back(path, first_step - 1)
            self._size_before_held = self._expected_size = path.stat().st_size
        except OSError as error:
            self._warn_of_disk(error)
            self._size_before_held = self._expected_size or 0

    def _owns_metrics(self) -> bool:
        """Scripts had the name to themselves before we wrote such a file for them."""
        path = self._folder.metrics
        size = path.stat().st_size if path.exists() else None
        if size != self._expected_size and size is not None:
            self._notes = self._notes._replace(writes_metrics=True)
        if self._notes.writes_metrics:
            self._warn_once("owner", f"The script writes {path} itself, so its reports are not added to that file.")
        return not self._notes.writes_metrics

    def _write_metrics(self) -> None:
        if self._is_held_written:
            return
        if self._owns_metrics():
            path = self._folder.metrics
            try:
                self._expected_size = metrics.write_from(path, self._size_before_held, self._held)
            except OSError as error:
                self._expected_size = path.stat().st_size if path.exists() else None
                self._warn_of_disk(error)
                return
            self._size_before_held = self._expected_size - len(metrics.as_line(self._held[-1]))
        self._held = self._held[-1:]
        self._is_held_written = True

    def _write_notes(self) -> bool:
        if self._notes != self._written_notes:
            try:
                write_json(self._folder.script_notes, self._notes.to_json(self._folder.path))
            except OSError as error:
                self._warn_of_disk(error)
                return False
            self._written_notes = self._notes
        return True

    def _warn_of_disk(self, error: OSError) -> None:
        text = f"Cannot write to {self._folder.path}: {reason(error)}. The script's reports are kept until it can be."
        self._warn_once("disk", text)


def catch_up(folder: RunFolder) -> None:
    """For when the ranks are gone. Their own scribe may have been ended with them, before it had read all."""
    with contextlib.suppress(OSError, Refusal):
        if folder.reports.exists() and not folder.reports_copied.exists():
            size = folder.metrics.stat().st_size if folder.metrics.exists() else None
            Scribe(folder, size, track=lambda _: None).close()
