"""Runs a user's script for `smoke`, until it has made a few steps or has had its time."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from launcher.cli.terminal import output
from launcher.cli.terminal.progress import Lines
from launcher.job.settings import Source
from launcher.job.spec import Job
from launcher.preflight.check import Checked, check_job
from launcher.preflight.request import Purpose, Request
from launcher.render.files import render
from launcher.runner.write_run import written
from launcher.smoke.script import judge_losses, trial_source, untested
from launcher.smoke.verdicts import Verdict
from launcher.store.run.folder import RunFolder
from launcher.supervisor.supervise import Bounds, supervise
from launcher.units import counted

RUNS = "the script runs"


class Limits(NamedTuple):
    steps: int
    seconds: float


class _Watched(Lines):
    def __init__(self, job: Job, limits: Limits) -> None:
        super().__init__(job)
        self.records: list[dict[str, Any]] = []
        self._steps_seen: set[int] = set()
        self._limits = limits
        self._began = time.monotonic()

    def on_step(self, record: dict[str, Any]) -> None:
        self.records.append(record)
        self._steps_seen.add(record["step"])
        super().on_step(record)

    def has_seen_enough(self) -> bool:
        is_not_finite = any(record.get("loss", 0) is None for record in self.records)
        is_late = time.monotonic() - self._began > self._limits.seconds
        return is_not_finite or is_late or len(self._steps_seen) >= self._limits.steps

    def describe(self) -> str:
        seconds = f"{time.monotonic() - self._began:.0f} s"
        return f"{counted(len(self._steps_seen), 'reported step')} in {seconds}"


def try_script(full: Checked, request: Request, limits: Limits, report: dict[str, Any]) -> Iterator[Verdict]:
    with tempfile.TemporaryDirectory() as scratch:
        yield from _try(full, request, limits, report, trial_source(full, Path(scratch)))


def _try(full: Checked, request: Request, limits: Limits, report: dict[str, Any], saved: Source) -> Iterator[Verdict]:
    secrets = {name: value for name, value in full.launcher.environment.items() if name in full.job.env}
    asked = Request({"out": request.flags.get("out")}, secrets=secrets, saved=saved)
    with check_job(asked, Purpose.RUN) as trial:
        job = trial.job
        shrunk = []
        if job.world_size < full.job.world_size:
            shrunk.append(f"world size {full.job.world_size:,} -> {job.world_size}")
        report.update(job=full.job.to_json(), miniature=job.to_json(), warnings=full.warnings, out=job.out)
        report.update(shrunk=shrunk, untested=list(untested(full.job, job)))
        folder, shown = RunFolder(job.out), _Watched(job, limits)
        with written(trial, render(job, trial.site)):
            nodes = trial.launcher.nodes(job, folder, port_is_fixed=False)
            outcome = supervise(job, folder, shown, nodes, Bounds(has_seen_enough=shown.has_seen_enough))
    if outcome.exit_code > 128:
        output.ending(str(outcome.error))
        raise click.exceptions.Exit(outcome.exit_code)
    if outcome.state == "completed":
        del report["untested"][0]
    if not any("loss" in record for record in shown.records):
        report["untested"].append("the loss: the script reported none to $GPTLAUNCH_METRICS")
    if report["untested"]:
        output.say("\n".join(["Not tested:", *(f"  - {item}" for item in report["untested"])]))
    ending = "to its end" if outcome.state == "completed" else "until it was cut short"
    detail = outcome.error or f"{shown.describe()} on {counted(job.gpus, 'rank')}, {ending}"
    yield Verdict(RUNS, not outcome.error, detail)
    yield from judge_losses(shown.records)
