"""Runs a smoke test: it checks the job at full size, and then runs a miniature or a script's trial."""

from collections.abc import Iterator

from launcher.job.values import SECONDS
from launcher.preflight.check import CheckedJob, check_job
from launcher.preflight.request import Purpose, Request
from launcher.problems import Refusal
from launcher.render.files import render
from launcher.runner.display import Display
from launcher.runner.single_process import run_single_process
from launcher.runner.supervision import supervise_once
from launcher.runner.write_run import written
from launcher.smoke.miniature import miniature_settings, shrunk, untested
from launcher.smoke.report import Report, end_if_signalled, notes_of
from launcher.smoke.trial import Limits, try_script
from launcher.smoke.verdicts import Verdict, judge
from launcher.store.run.folder import RunFolder
from launcher.units import counted

VALID = "the full-size job passes its checks"
RUNS = "the miniature runs to its end"


def smoke_test(
    request: Request, report: Report, display: Display, script_steps: int | None, script_time: str | None
) -> Iterator[Verdict]:
    """Yield each verdict as it is reached, and note in the report what was and was not tested."""
    with check_job(request, Purpose.SMOKE) as full:
        if not full.job.script and (script_steps or script_time):
            raise Refusal("--script-steps and --script-time bound a script, and there is no --script. Leave them out.")
        limits = Limits(script_steps or 10, SECONDS.parse_flag("--script-time", script_time or "5m"))
        rendered = render(full.job, full.site)
    display.warn(*full.warnings, *rendered.warnings)
    display.describe_job(full.job)
    yield Verdict(VALID, True, f"rendered {', '.join(rendered.files)}")
    if full.job.script:
        yield from try_script(full, request, limits, report, display)
        return
    settings = miniature_settings(full.job, len(full.machine.gpus.visible))
    with check_job(Request({**settings, "out": request.flags.get("out")}), Purpose.RUN) as small:
        report.update(job=full.job.to_json(), miniature=small.job.to_json(), warnings=full.warnings, out=small.job.out)
        report.update(shrunk=shrunk(full.job, small.job), untested=list(untested(full.job, small.job)))
        display.say("\n".join(notes_of(report)))
        yield from _run_miniature(small, display)


def _run_miniature(small: CheckedJob, display: Display) -> Iterator[Verdict]:
    job = small.job
    folder = RunFolder(job.out)
    with written(small, render(job, small.site)):
        outcome = supervise_once(small, display)
    end_if_signalled(outcome, display)
    yield Verdict(RUNS, not outcome.error, outcome.error or f"{job.steps} steps on {counted(job.gpus, 'rank')}")
    if not outcome.error:
        yield from judge(job, folder.read_metrics(), run_single_process(folder, job.python, "reference"))
