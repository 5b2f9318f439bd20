"""One of our own modules that measures the ranks without a model: a proxy, or a calibration."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from launcher.problems import Problem
from launcher.programs.script import Script

if TYPE_CHECKING:
    from launcher.job.settings import Settings
    from launcher.job.spec import Job

# Run folders store these names.
PROXY = "launcher.worker.proxy"
CALIBRATION = "launcher.worker.calibrate"
PROBES = (PROXY, CALIBRATION)


class Probe(Script):
    """It is started and watched as a script is. What it is to measure is in the job's `probe`."""

    may_report = False

    def options_left(self, job: "Job", settings: "Settings") -> dict[str, Any]:
        return {}

    def check_files(self, job: "Job") -> Iterator[Problem]:
        yield from ()
