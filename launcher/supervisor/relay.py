"""Passes what one attempt's ranks write on to whoever shows it. Nothing that goes wrong here may end the job."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Protocol

from launcher.job.secrets import masked_settings
from launcher.job.spec import Job
from launcher.store.files import afresh, read_json_lines, read_on
from launcher.store.run.events import Configured, Event, Saved, Spent, Started, Warned
from launcher.store.run.folder import RunFolder
from launcher.store.run.metrics import as_json
from launcher.store.scripts.reports import ReportReader


class Listener(Protocol):
    def on_event(self, event: Event) -> None: ...

    def on_step(self, record: dict[str, Any]) -> None: ...

    def on_output(self, text: str) -> None: ...


class Relay:
    def __init__(self, job: Job, folder: RunFolder, listener: Listener) -> None:
        self._job, self._folder, self._listener = job, folder, listener
        self.has_begun = False
        self._events_offset = 0
        # Unknown until the ranks have begun, and have cut the file back to their checkpoint.
        self._metrics_offset: int | None = None
        self._log_offset = folder.rank_log(0).stat().st_size if folder.rank_log(0).exists() else 0
        self._reports = ReportReader(folder.messages.reports)
        self._has_warned = False
        # `has_reported_save` is only a script's claim, while `has_saved` means a checkpoint that counts.
        self.has_reported_save = self.has_saved = False

    @property
    def has_reports(self) -> bool:
        return self._reports.offset > 0

    def tell(self, event: Event) -> None:
        with contextlib.suppress(Exception):
            self._listener.on_event(event)

    def pass_on(self, is_final: bool = False) -> bool:
        """Pass on whatever is new, and return whether there was a sign of progress."""
        before = (self._events_offset, self._log_offset, self._reports.offset)
        if self._job.script:
            with self._surviving():
                self._pass_on_output(is_final)
            with self._surviving():
                self._pass_on_reports(is_final)
        with self._surviving():
            self._pass_on_events()
        return (self._events_offset, self._log_offset, self._reports.offset) != before

    def _pass_on_reports(self, is_final: bool) -> None:
        """Pass on the script's reports as it wrote them.

        `metrics.jsonl` would not do, because its last line is rewritten whenever a report adds to that step.
        """
        for report in self._reports.read_on(is_final):
            self.has_reported_save |= bool(report.checkpoint)
            if report.spent:
                self.tell(Spent(*report.spent))
            if report.settings:
                self.tell(Configured(masked_settings(self._job, report.settings, os.environ)))
            if report.record:
                with self._surviving():
                    self._listener.on_step(as_json(report.record))

    def _pass_on_events(self) -> None:
        events, self._events_offset = self._folder.messages.read_events(self._events_offset)
        for event in events:
            self._pass_on_steps()
            self.has_saved |= isinstance(event, Saved)
            with self._surviving():
                if isinstance(event, Started):
                    self._metrics_offset = event.metrics_offset
                    self.has_begun = True
                self._listener.on_event(event)
        self._pass_on_steps()

    def _pass_on_steps(self) -> None:
        if self._metrics_offset is None:
            return
        with self._surviving():
            records, self._metrics_offset = read_json_lines(self._folder.metrics, self._metrics_offset)
            for record in records:
                with self._surviving():
                    self._listener.on_step(record)

    def _pass_on_output(self, is_final: bool) -> None:
        """Pass on what a script's first rank prints, which also counts as progress."""
        # The log may be an earlier attempt's, but the heartbeat is cleared before each attempt.
        self.has_begun = self.has_begun or afresh(self._folder.messages.heartbeat).exists()
        log = self._folder.rank_log(0)
        # A progress bar ends its lines with a carriage return.
        if fresh := read_on(log, self._log_offset, up_to_last_of=b"" if is_final else b"\r\n"):
            self._log_offset += len(fresh)
            self._listener.on_output(fresh.decode(errors="replace"))

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self.tell(Warned(f"Some of the run's progress cannot be shown ({error!r}). The job goes on."))
            self._has_warned = True
