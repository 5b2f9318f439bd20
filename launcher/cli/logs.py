"""`gptlaunch logs`."""

import contextlib
import time
from collections import deque
from pathlib import Path

import click

from launcher.cli import output
from launcher.cluster.run_state import ACTIVE, current_status, open_run
from launcher.job.problems import Refusal
from launcher.store.run_folder import RunFolder

# Each look at a submitted job's state is a question to Slurm's controller.
_STATE_EVERY_S = 3


@click.command()
@click.argument("run", type=click.Path())
@click.option("--rank", type=click.IntRange(0), help="Whose log. [rank 0's, or Slurm's until there is one]")
@click.option("--lines", "-n", type=click.IntRange(0), help="Only the last N lines.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
def logs(run: str, rank: int | None, lines: int | None, follow: bool) -> None:
    """Print a rank's output from the run in the folder RUN."""
    folder = open_run(run)
    ranks = folder.read_job()["world_size"]
    if rank is not None and rank >= ranks:
        raise Refusal(f"The run has ranks 0 to {ranks - 1}, so there is no --rank {rank}.")
    choices = [folder.rank_log(rank or 0), *[folder.slurm_log, folder.launcher_log] * (rank is None)]
    path = next((path for path in choices if path.exists()), choices[0])
    offset = 0
    if path.exists():
        with path.open("rb") as file:
            for line in file if lines is None else deque(file, lines):
                output.say_log(line.decode(errors="replace"))
            offset = file.tell()
    elif not follow:
        output.say(f"There is no {path} yet. The run is {current_status(folder)['state']}.")
    if follow:
        follow_log(folder, path, offset)


def follow_log(folder: RunFolder, path: Path, offset: int) -> None:
    is_active, asked_at = True, 0.0
    while is_active:
        if time.monotonic() - asked_at > _STATE_EVERY_S:
            is_active, asked_at = current_status(folder)["state"] in ACTIVE, time.monotonic()
        time.sleep(0.3)
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(offset)
            fresh = file.read()
            fresh = fresh[: fresh.rfind(b"\n") + 1] if is_active else fresh
            offset += len(fresh)
            output.say_log(fresh.decode(errors="replace"))
