"""Implements `gptlaunch doctor`."""

from typing import TYPE_CHECKING

import click

from launcher.cli.options.job_options import JobCommand
from launcher.cli.terminal import output
from launcher.job.hosts import name_some
from launcher.units import counted

if TYPE_CHECKING:
    from launcher.preflight.request import Request

_STYLES = {"ok": "green", "warning": "yellow", "failure": "bold red"}


@click.command(cls=JobCommand)
@output.json_option
def doctor(request: "Request", as_json: bool) -> int:
    """Show what this machine, or each of a job's hosts, can run, and how to fix what it cannot.

    It makes the checks that `run` makes before a launch. Exits 1 if any fails.
    """
    from rich.table import Table
    from rich.text import Text

    from launcher.hosts.examine import THIS_MACHINE
    from launcher.preflight.check import check_job
    from launcher.preflight.request import Purpose
    from launcher.store.code import sent

    with check_job(request, Purpose.DOCTOR) as checked:
        checks = sorted(checked.host_checks, key=lambda found: found.check.lower())
    if received := sent.received():
        checks = [one._replace(hosts=(received.host,)) if one.hosts == (THIS_MACHINE,) else one for one in checks]
    output.warn(*checked.warnings)
    failures = sum(found.level == "failure" for found in checks)
    rows = [{**found._asdict(), "detail": str(found.detail)} for found in checks]
    output.result({"ok": not failures, "checks": rows, "warnings": checked.warnings})
    if not as_json:
        table = Table("check", "hosts", "result", "detail and remedy", box=None, pad_edge=False)
        for found in checks:
            detail = Text(output.printable(str(found.detail)), overflow="fold")
            table.add_row(found.check, name_some(list(found.hosts)), Text(found.level, _STYLES[found.level]), detail)
        output.console().print(table, width=None if output.stream().isatty() else 200, crop=False)
        output.say(f"{counted(failures, 'check')} failed." if failures else "The job can run.", bold=True)
    return 1 if failures else 0
