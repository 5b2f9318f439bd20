"""Shows a launch on the terminal."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from launcher.cli.terminal import output
from launcher.cli.terminal.describe import describe_job, describe_launch
from launcher.cli.terminal.follow import follow_log
from launcher.cli.terminal.progress import Lines, showing_progress
from launcher.job.spec import Job
from launcher.preflight.check import CheckedJob
from launcher.store.run.folder import RunFolder


class Terminal:
    def __init__(self, *, is_brief: bool = False) -> None:
        # A command that sums its runs up itself leaves out the job's description and the last line.
        self._is_brief = is_brief
        self._shown: list[Lines] = []

    def say(self, text: str, *, bold: bool = False) -> None:
        output.say(text, bold=bold)

    def warn(self, *warnings: str) -> None:
        output.warn(*warnings)

    def error(self, text: str) -> None:
        output.ending(text)

    def describe_launch(self, checked: CheckedJob) -> None:
        if not self._is_brief:
            output.say("\n".join(describe_launch(checked)))

    def describe_job(self, job: Job) -> None:
        output.say("\n".join(describe_job(job)))

    @contextlib.contextmanager
    def progress(self, job: Job, *, has_bar: bool = True) -> Iterator[Lines]:
        with showing_progress(job, has_bar=has_bar) as lines:
            self._shown.append(lines)
            yield lines

    def done(self, checked: CheckedJob) -> None:
        if not self._is_brief:
            fall = self._describe_fall(is_continued=checked.start.history is not None)
            places = " and in ".join(filter(None, (checked.job.out, checked.job.store)))
            output.say(f"Done{fall}. The run is in {places}", bold=True)

    def _describe_fall(self, *, is_continued: bool) -> str:
        first = next((lines.first for lines in self._shown if lines.first), None)
        last = self._shown[-1].last
        if not (first and last) or None in (first["loss"], last["loss"]):
            return ""
        # A queued run is resumed in its folder even for its first step.
        since = f" since step {first['step']:,}" if is_continued and first["step"] > 1 else ""
        return f": loss {first['loss']:.4f} -> {last['loss']:.4f}{since}"

    def notify(self, folder: RunFolder, event: str, environment: Mapping[str, str]) -> None:
        from launcher.cli.terminal.notifying import notify

        notify(folder, event, environment)

    def follow_log(self, folder: RunFolder, path: Path, offset: int) -> None:
        follow_log(folder, path, offset)
