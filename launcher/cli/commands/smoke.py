"""`gptlaunch smoke`."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from launcher.cli.options.job_options import JobCommand
from launcher.cli.options.paths import LocalPath
from launcher.cli.terminal import output
from launcher.cli.terminal.describe import describe_job
from launcher.job.values import SECONDS
from launcher.problems import Failure, Refusal, brief
from launcher.units import counted

if TYPE_CHECKING:
    from launcher.cli.script_trial import Limits
    from launcher.preflight.check import Checked
    from launcher.preflight.request import Request
    from launcher.smoke.verdicts import Verdict

_VALID = "the full-size job passes its checks"
_RUNS = "the miniature runs to its end"


@click.command(cls=JobCommand)
@click.option("--junit", metavar="FILE", type=LocalPath(path_type=Path, dir_okay=False), help="Write JUnit XML.")
@click.option("--script-steps", type=click.IntRange(1), help="End a script after N reported steps. [10]", metavar="N")
@click.option("--script-time", metavar="TIME", help="End a script that is still at work after this long. [5m]")
@output.json_option
def smoke(
    request: "Request", junit: Path | None, script_steps: int | None, script_time: str | None, as_json: bool
) -> int:
    """Check a job at full size, then really run a miniature of it here and compare it with a single process.

    Give it the production job's options. The miniature's run folder is kept if it fails, or if --out names it.
    A --script is run as it is, on a few ranks, and fails on a crash, a hang or a loss that is not finite.
    Exits 0 if all is well, 1 if a check fails, and 2 if the job is refused.
    """
    from launcher.cli.terminal.junit import check_junit_path, write_junit
    from launcher.smoke.verdicts import Verdict

    if junit:
        check_junit_path(junit)
    began = time.monotonic()
    verdicts: list[Verdict] = []
    report: dict[str, Any] = {}
    try:
        for verdict in _checks(request, report, script_steps, script_time):
            verdicts.append(verdict)
            output.say(f"{'pass' if verdict.passed else 'FAIL'}  {verdict.name}: {verdict.detail}")
    except (Refusal, Failure) as error:
        verdicts.append(Verdict(_RUNS if verdicts else _VALID, False, str(error)))
        raise
    finally:
        if junit:
            notes = _notes(report) if "shrunk" in report else []
            write_junit(junit, verdicts, notes, time.monotonic() - began)
    passed = all(verdict.passed for verdict in verdicts)
    if passed and "out" not in request.flags:
        shutil.rmtree(report.pop("out"))
    kept = f" The miniature is in {report['out']}" if "out" in report else ""
    output.say(f"Smoke test {'passed' if passed else 'FAILED'}.{kept}", bold=True)
    output.result({"passed": passed, "checks": [verdict._asdict() for verdict in verdicts], **report})
    return 0 if passed else 1


def _script_limits(steps: int | None, time_text: str | None) -> "Limits":
    from launcher.cli.script_trial import Limits

    try:
        return Limits(steps or 10, SECONDS.parse(time_text or "5m"))
    except ValueError as wanted:
        raise Refusal(f"--script-time must be {wanted}, not {brief(time_text)}.") from None


def _checks(
    request: "Request", report: dict[str, Any], script_steps: int | None, script_time: str | None
) -> Iterator["Verdict"]:
    from launcher.preflight.check import check_job
    from launcher.preflight.request import Purpose, Request
    from launcher.render.files import render
    from launcher.smoke.miniature import miniature_settings, shrunk, untested
    from launcher.smoke.verdicts import Verdict

    with check_job(request, Purpose.SMOKE) as full:
        is_script = bool(full.job.script)
        if not is_script and (script_steps or script_time):
            raise Refusal("--script-steps and --script-time bound a script, and there is no --script. Leave them out.")
        limits = _script_limits(script_steps, script_time)
        rendered = render(full.job, full.site)
    output.warn(*full.warnings, *rendered.warnings)
    output.say("\n".join(describe_job(full.job)))
    yield Verdict(_VALID, True, f"rendered {', '.join(rendered.files)}")
    if is_script:
        from launcher.cli.script_trial import try_script

        yield from try_script(full, request, limits, report)
        return
    settings = miniature_settings(full.job, len(full.machine.gpus.visible))
    with check_job(Request({**settings, "out": request.flags.get("out")}), Purpose.RUN) as small:
        report.update(job=full.job.to_json(), miniature=small.job.to_json(), warnings=full.warnings, out=small.job.out)
        report.update(shrunk=shrunk(full.job, small.job), untested=list(untested(full.job, small.job)))
        output.say("\n".join(_notes(report)))
        yield from _run_miniature(small)


def _notes(report: dict[str, Any]) -> list[str]:
    return [
        f"Shrunk: {', '.join(report['shrunk']) or 'nothing'}.",
        "Not tested:",
        *(f"  - {item}" for item in report["untested"]),
    ]


def _run_miniature(small: "Checked") -> Iterator["Verdict"]:
    from launcher.cli.terminal.progress import showing_progress
    from launcher.render.files import render
    from launcher.runner.single_process import run_single_process
    from launcher.runner.write_run import written
    from launcher.smoke.verdicts import Verdict, judge
    from launcher.store.run.folder import RunFolder
    from launcher.supervisor.supervise import supervise

    job = small.job
    folder = RunFolder(job.out)
    with written(small, render(job, small.site)), showing_progress(job) as shown:
        outcome = supervise(job, folder, shown, small.launcher.nodes(job, folder, port_is_fixed=False))
    if outcome.exit_code > 128:
        output.ending(str(outcome.error))
        raise click.exceptions.Exit(outcome.exit_code)
    yield Verdict(_RUNS, not outcome.error, outcome.error or f"{job.steps} steps on {counted(job.gpus, 'rank')}")
    if not outcome.error:
        yield from judge(job, folder.read_metrics(), run_single_process(folder, job.python, "reference"))
