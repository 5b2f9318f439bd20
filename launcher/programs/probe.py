"""Describes our own modules that measure the ranks without a model: the proxy and the calibration."""

from collections.abc import Iterator
from typing import Any

from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.problems import Problem
from launcher.programs.script import Script


class Probe(Script):
    """Measures what the job's `probe` says. It is started and watched as a script is."""

    def derived(self, job: Job) -> dict[str, Any]:
        return {"hang_timeout": 0.0}

    def options_left(self, job: Job, settings: Settings) -> dict[str, Any]:
        return {}

    def check_files(self, job: Job) -> Iterator[Problem]:
        yield from ()
