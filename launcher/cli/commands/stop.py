"""Implements `gptlaunch stop`."""

import click

from launcher import run_state
from launcher.cli.commands.status import show_status
from launcher.cli.options.paths import LocalPath
from launcher.cli.terminal import output


@click.command()
@click.argument("run", type=LocalPath())
@output.json_option
def stop(run: str, as_json: bool) -> None:
    """Have the run in the folder RUN save and end, and wait until it has. A queued job is cancelled."""
    folder = run_state.find_run(run)
    show_status(folder, run_state.stop(folder), as_json)
