"""`gptlaunch status`."""

import click

from launcher.cli import output
from launcher.cli.describe import describe_job
from launcher.launchers.run_state import RunState, current_state, open_run
from launcher.store.checkpoint_search import checkpoints_under
from launcher.store.run_folder import RunFolder


@click.command()
@click.argument("run", type=click.Path())
@output.json_option
def status(run: str, as_json: bool) -> None:
    """Show the state of the run in the folder RUN, however it was launched."""
    folder = open_run(run)
    show_status(folder, current_state(folder), as_json)


def show_status(folder: RunFolder, state: RunState, as_json: bool) -> None:
    job, last = folder.read_job().job, folder.last_metrics()
    newest = next(map(str, checkpoints_under(folder.path)), None)
    output.result({**state.to_json(), "steps": job.steps, "last": last, "checkpoint": newest})
    if as_json:
        return
    status = state.status
    headline = f"state   {status['state']}"
    if state.submission:
        headline += f", {state.submission}"
    if state.in_queue:
        headline += f" {state.in_queue.text}"
    output.say(headline, bold=True)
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
