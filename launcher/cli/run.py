"""`gptlaunch run`."""

import os
import shlex
from typing import TYPE_CHECKING

import click

from launcher.cli import output
from launcher.cli.describe import describe_launch
from launcher.cli.job_options import JobCommand
from launcher.job.problems import Refusal

if TYPE_CHECKING:
    from launcher.backends.render import Rendered
    from launcher.launch.gather import Request
    from launcher.launch.preflight import Checked


@click.command(cls=JobCommand)
@click.option("--dry-run", is_flag=True, help="Show the command, environment and files. With --out, write them.")
@output.json_option
def run(request: "Request", dry_run: bool, as_json: bool) -> int:
    """Check a job, render its files, launch it and see it through."""
    try:
        return _run(request, dry_run, as_json)
    except Refusal as refusal:
        # Inside a batch job nobody is watching, so the run's status has to say it.
        if "GPTLAUNCH_BATCH" in os.environ and not dry_run:
            from launcher.cluster.slurm import own_batch_folder

            if (folder := own_batch_folder()) and not folder.is_locked():
                folder.update_status(state="failed", error=str(refusal))
        raise


def _run(request: "Request", dry_run: bool, as_json: bool) -> int:
    from launcher.backends.render import render
    from launcher.launch.preflight import check_job

    with check_job(request, "dry run" if dry_run else "run") as checked:
        rendered = render(checked.job, checked.site)
        if dry_run:
            _show(checked, rendered, as_json)
            return 0
        from launcher.cli.launching import launch

        code, summary = launch(checked, rendered)
        output.result(summary)
        return code


def _show(checked: "Checked", rendered: "Rendered", as_json: bool) -> None:
    from launcher.backends.render import shell_word

    # Looking at how a run would resume must not change it.
    writes = "out" not in checked.derived and not checked.start.in_place
    if writes:
        from launcher.launch.stage import staged

        with staged(checked, rendered, launches=False):
            pass
    output.warn(*checked.warnings)
    hosts = {"hosts": [host.name for host in checked.placement.hosts]} if checked.placement.hosts else {}
    output.result(
        {
            "job": checked.job.to_json(),
            **rendered._asdict(),
            **hosts,
            "estimate": checked.estimate and checked.estimate.to_json(),
            "warnings": checked.warnings,
        }
    )
    if as_json:
        return
    output.say("\n".join(describe_launch(checked)))
    sections = {
        "Command": " ".join(map(shell_word, rendered.command)),
        "Environment": "\n".join(f"{name}={shlex.quote(value)}" for name, value in rendered.env.items()),
        **rendered.files,
    }
    for title, text in sections.items():
        output.say(f"\n--- {title}", bold=True)
        output.say(text.rstrip())
    runner, name = ("sbatch", "job.sbatch") if "job.sbatch" in rendered.files else ("bash", "launch.sh")
    script = f"{runner} {shlex.quote(f'{checked.job.out}/{name}')}"
    output.say(f"\nWritten. Start it with: {script}" if writes else "\nDry run: nothing was written or started.")
