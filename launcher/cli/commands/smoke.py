"""Implements `gptlaunch smoke`."""

import shutil
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from launcher.cli.options.job_options import JobCommand
from launcher.cli.options.paths import LocalPath
from launcher.cli.terminal import output
from launcher.problems import Failure, Refusal

if TYPE_CHECKING:
    from launcher.preflight.request import Request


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
    from launcher.cli.terminal.display import Terminal
    from launcher.cli.terminal.junit import check_junit_path, write_junit
    from launcher.smoke.report import Interruption, notes_of
    from launcher.smoke.run import RUNS, VALID, smoke_test
    from launcher.smoke.verdicts import Verdict

    if junit:
        check_junit_path(junit, "smoke")
    began = time.monotonic()
    verdicts: list[Verdict] = []
    report: dict[str, Any] = {}
    try:
        for verdict in smoke_test(request, report, Terminal(), script_steps, script_time):
            verdicts.append(verdict)
            output.say(f"{'pass' if verdict.passed else 'FAIL'}  {verdict.name}: {verdict.detail}")
    except Interruption as interruption:
        return interruption.exit_code
    except (Refusal, Failure) as error:
        verdicts.append(Verdict(RUNS if verdicts else VALID, False, str(error)))
        raise
    finally:
        if junit:
            notes = notes_of(report) if "shrunk" in report else []
            write_junit(junit, "smoke", verdicts, notes, time.monotonic() - began)
    passed = all(verdict.passed for verdict in verdicts)
    if passed and "out" not in request.flags:
        shutil.rmtree(report.pop("out"))
    kept = f" The miniature is in {report['out']}" if "out" in report else ""
    output.say(f"Smoke test {'passed' if passed else 'FAILED'}.{kept}", bold=True)
    output.result({"passed": passed, "checks": [verdict._asdict() for verdict in verdicts], **report})
    return 0 if passed else 1
