"""Implements `gptlaunch calibrate`."""

import json
import shutil
from typing import TYPE_CHECKING

import click

from launcher.cli.options.job_options import JobCommand
from launcher.cli.terminal import output
from launcher.units import counted

if TYPE_CHECKING:
    from launcher.preflight.request import Request


@click.command(cls=JobCommand)
@output.json_option
def calibrate(request: "Request", as_json: bool) -> int:
    """Measure this cluster into the hardware file named by --out, for `plan --hardware`.

    It takes --precision and the options that say where to launch. Without --gpus, it uses this machine's GPUs,
    or two CPU processes. The network is measured if there are several nodes.
    """
    from launcher.cli.terminal.display import Terminal
    from launcher.plan.calibration import calibrated, hardware_file
    from launcher.preflight.check import check_job
    from launcher.preflight.request import Purpose
    from launcher.runner.calibration_setup import set_up_calibration
    from launcher.runner.launch import launch
    from launcher.schedulers.local import NodeRank
    from launcher.store.files import write_whole

    path, probe = set_up_calibration(request)
    with check_job(probe, Purpose.RUN) as checked:
        output.say(f"Measuring on {counted(checked.job.world_size, 'rank')}")
        launched = launch(checked, Terminal(is_brief=True))
    if launched.outcome.exit_code or checked.job.node_rank:
        output.result(launched.to_json())
        return launched.outcome.exit_code
    measured = json.loads((launched.folder.path / "calibration.json").read_text())
    hardware, left = calibrated(checked.target.hardware, checked.job, measured)
    write_whole(path, hardware_file(hardware, left).encode())
    # The other nodes of a --node-rank launch may still be reading the run folder.
    if not isinstance(checked.scheduler, NodeRank):
        shutil.rmtree(launched.folder.path)
    output.result({"out": str(path), "hardware": hardware._asdict(), "not_measured": left})
    output.say(f"{path.read_text()}\nPlan with: gptlaunch plan --hardware {path}")
    return 0
