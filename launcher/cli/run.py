"""`gptlaunch run`."""

import shlex
from typing import TYPE_CHECKING

import click

from launcher.cli import output
from launcher.cli.describe import describe_launch
from launcher.cli.job_options import JobCommand

if TYPE_CHECKING:
    from launcher.backends.render import Rendered
    from launcher.launch.gather import Request
    from launcher.launch.preflight import Checked


@click.command(cls=JobCommand)
@click.option("--dry-run", is_flag=True, help="Show the command, environment and files. With --out, write them.")
@output.json_option
def run(request: "Request", dry_run: bool, as_json: bool) -> int:
    """Check a job, render its files, launch it and see it through."""
    from launcher.backends.render import render
    from launcher.launch.preflight import check_job

    with check_job(request, dry_run=dry_run) as checked:
        rendered = render(checked.job, checked.site)
        if dry_run:
            _show(checked, rendered, as_json)
            return 0
        return _launch(checked, rendered)


def _show(checked: "Checked", rendered: "Rendered", as_json: bool) -> None:
    from launcher.backends.render import shell_word

    # Looking at how a run would resume must not change it.
    writes = "out" not in checked.derived and not checked.start.in_place
    if writes:
        from launcher.launch.stage import staged

        with staged(checked, rendered):
            pass
    output.warn(*checked.warnings)
    output.result({"job": checked.job.to_json(), **rendered._asdict(), "warnings": checked.warnings})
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
    script = shlex.quote(f"{checked.job.out}/launch.sh")
    output.say(f"\nWritten. Start it with: bash {script}" if writes else "\nDry run: nothing was written or started.")


def _launch(checked: "Checked", rendered: "Rendered") -> int:
    from launcher.cli.progress import showing_progress
    from launcher.cluster.supervisor import supervise
    from launcher.launch.stage import staged
    from launcher.store.checkpoint import list_checkpoints
    from launcher.store.run_folder import RunFolder

    job, resumes = checked.job, checked.start.resumes
    summary = {"out": job.out, "warnings": checked.warnings}
    if resumes and resumes.step == job.steps and checked.start.in_place:
        with RunFolder(job.out).lock():
            RunFolder(job.out).update_status(state="completed", error=None, step=job.steps)
        output.say(f"{job.out} has already made its {job.steps} steps. A larger --steps extends it.")
        output.result({**summary, "state": "completed", "error": None, "last": None})
        return 0
    output.warn(*checked.warnings)
    with staged(checked, rendered) as folder:
        output.say("\n".join(describe_launch(checked)))
        with showing_progress(job) as shown:
            outcome = supervise(job, folder, shown)
    if outcome.error:
        output.error(outcome.error)
        if not job.script and (saved := list_checkpoints(folder.checkpoints(job))):
            output.say(f"Continue from {saved[0].name} with: gptlaunch run --resume {shlex.quote(job.out)}")
    elif shown.first and shown.last and None not in (shown.first["loss"], shown.last["loss"]):
        output.say(
            f"Done: loss {shown.first['loss']:.4f} -> {shown.last['loss']:.4f}. The run is in {job.out}", bold=True
        )
    else:
        output.say(f"Done. The run is in {job.out}", bold=True)
    output.result({**summary, "state": outcome.state, "error": outcome.error, "last": shown.last})
    return outcome.exit_code
