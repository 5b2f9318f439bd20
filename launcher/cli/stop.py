"""`gptlaunch stop`."""

import click

from launcher.cli import output
from launcher.cli.paths import LocalPath
from launcher.cli.status import show_status
from launcher.launchers import run_state


@click.command()
@click.argument("run", type=LocalPath())
@output.json_option
def stop(run: str, as_json: bool) -> None:
    """Have the run in the folder RUN save and end, and wait until it has. A queued job is cancelled."""
    folder = run_state.find_run(run)
    show_status(folder, run_state.stop(folder), as_json)
