"""Describes a command of our own, such as `prepare`, that waits in a queue as a job does."""

import shlex
from collections.abc import Mapping, Sequence

from launcher.job.spec import TASK, Job
from launcher.programs.probe import Probe

TASK_RESULT = "result.json"


class Task(Probe):
    def __init__(self, command: Sequence[str]) -> None:
        super().__init__(TASK)
        self._command = command

    def boot_arguments(self, job: Job, config_path: str, versions: Mapping[str, str]) -> list[str]:
        return [TASK]

    def describe(self) -> list[str]:
        return [f"command gptlaunch {shlex.join(self._command)}"]
