"""`gptlaunch doctor`."""

from typing import TYPE_CHECKING

import click

from launcher.cli import output
from launcher.cli.job_options import JobCommand
from launcher.job.hosts import name_some

if TYPE_CHECKING:
    from launcher.launch.gather import Request

_STYLES = {"ok": "green", "warning": "yellow", "failure": "bold red"}


@click.command(cls=JobCommand)
@output.json_option
def doctor(request: "Request", as_json: bool) -> int:
    """Show what this machine, or each of a job's hosts, can run, and how to mend what it cannot.

    It makes the checks that `run` makes before a launch. Exits 1 if any fails.
    """
    from rich.table import Table
    from rich.text import Text

    from launcher.launch.preflight import check_job

    with check_job(request, "doctor") as checked:
        findings = sorted(checked.findings, key=lambda finding: finding.check.lower())
    output.warn(*checked.warnings)
    failures = sum(finding.level == "failure" for finding in findings)
    rows = [{**finding._asdict(), "detail": str(finding.detail)} for finding in findings]
    output.result({"ok": not failures, "checks": rows, "warnings": checked.warnings})
    if not as_json:
        table = Table("check", "hosts", "result", "detail and remedy", box=None, pad_edge=False)
        for finding in findings:
            detail = Text(output.printable(str(finding.detail)), overflow="fold")
            table.add_row(
                finding.check, name_some(list(finding.hosts)), Text(finding.level, _STYLES[finding.level]), detail
            )
        output.console().print(table, width=None if output.stream().isatty() else 200, crop=False)
        output.say(f"{output.counted(failures, 'check')} failed." if failures else "The job can run.", bold=True)
    return 1 if failures else 0
