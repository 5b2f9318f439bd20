"""`gptlaunch status`."""

from typing import Any

import click

from launcher.cli import output
from launcher.cli.describe import describe_job
from launcher.cluster.run_state import current_status, open_run
from launcher.job.spec import Job
from launcher.store.checkpoint_search import checkpoints_under
from launcher.store.run_folder import RunFolder


@click.command()
@click.argument("run", type=click.Path())
@output.json_option
def status(run: str, as_json: bool) -> None:
    """Show the state of the run in the folder RUN, however it was launched."""
    folder = open_run(run)
    show_status(folder, current_status(folder), as_json)


def show_status(folder: RunFolder, status: dict[str, Any], as_json: bool) -> None:
    job, last = Job.from_json(folder.read_job()), folder.last_metrics()
    newest = next(map(str, checkpoints_under(folder.path)), None)
    output.result({**status, "steps": job.steps, "last": last, "checkpoint": newest})
    if as_json:
        return
    slurm = f", Slurm job {status['slurm_job']} {status['slurm_state'] or ''}".rstrip() if "slurm_job" in status else ""
    output.say(f"state   {status['state']}{slurm}", bold=True)
    output.say("\n".join(describe_job(job)))
    if last:
        loss = "not finite" if last.get("loss") is None else f"{last['loss']:.4f}"
        has_own_speed = last.get("tokens_per_s") and last["step"] > folder.own_speeds_after()
        speed = f", {last['tokens_per_s']:,.0f} tokens/s" if has_own_speed else ""
        output.say(f"step    {last['step']:,} of {job.steps:,}: loss {loss}{speed}")
    if newest:
        output.say(f"saved   {newest}")
    if status["error"]:
        output.say(f"error   {status['error']}")
