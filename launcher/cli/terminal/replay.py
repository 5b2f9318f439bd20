"""Turns the JSON lines of rank 0's log back into what the run showed as it went."""

import contextlib
from collections import deque

from launcher.cli.terminal import output
from launcher.cli.terminal.progress import Lines
from launcher.job.spec import Job
from launcher.store.files import parse_json_line
from launcher.store.run.events import parse_event

# Room for a traceback.
_KEPT_LINES = 200


class Replay(Lines):
    def __init__(self, job: Job, *, keeps_other_output: bool) -> None:
        """Leave out the frameworks' output, as the live run did, unless `keeps_other_output` is set.

        A script's output always stays.
        """
        super().__init__(job)
        self._keeps_other_output = keeps_other_output or bool(job.script)
        self._said: list[str] = []
        self.has_left_out = False
        # The last lines that were left out.
        self.last_words: deque[str] = deque(maxlen=_KEPT_LINES)

    def say(self, text: str) -> None:
        self._said += text.splitlines()

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def read(self, line: str) -> list[str]:
        self._said = []
        if self._retell(line):
            return self._said
        shown = output.as_last_drawn(line)
        if self._keeps_other_output:
            self._said.append(shown)
        else:
            self.has_left_out = True
            self.last_words.append(shown)
        return self._said

    def _retell(self, line: str) -> bool:
        """Replay a line that the trainer wrote, and return whether it was one."""
        if self.job.script or not line.lstrip("\0").startswith('{"'):
            return False
        record = parse_json_line(line.encode()) or {}
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
            if event := parse_event(record):
                self.on_event(event)
                return True
            if "step" in record and "loss" in record:
                self.on_step(record)
                return True
        return False
