"""`gptlaunch calibrate`."""

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import click

from launcher.cli.options.job_options import JobCommand
from launcher.cli.terminal import output
from launcher.problems import Refusal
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
    from launcher.cli.launching import launch
    from launcher.plan.calibration import calibrated, hardware_file
    from launcher.preflight.check import check_job
    from launcher.preflight.request import Purpose
    from launcher.store.files import write_whole

    path, probe = _set_up(request)
    with check_job(probe, Purpose.RUN) as checked:
        output.say(f"Measuring on {counted(checked.job.world_size, 'rank')}")
        launched = launch(checked, describes=False)
    if launched.outcome.exit_code or checked.job.node_rank:
        output.result(launched.to_json())
        return launched.outcome.exit_code
    measured = json.loads((launched.folder.path / "calibration.json").read_text())
    hardware, left = calibrated(checked.target.hardware, checked.job, measured)
    write_whole(path, hardware_file(hardware, left).encode())
    # The other nodes of a --node-rank launch may still be reading it.
    if checked.launcher.starts_every_node:
        shutil.rmtree(launched.folder.path)
    output.result({"out": str(path), "hardware": hardware._asdict(), "not_measured": left})
    output.say(f"{path.read_text()}\nPlan with: gptlaunch plan --hardware {path}")
    return 0


def _set_up(request: "Request") -> tuple[Path, "Request"]:
    """The hardware file to write, and the job that measures it."""
    from launcher.hosts.gpus import find_gpus
    from launcher.job.spec import CALIBRATION
    from launcher.preflight.merge_settings import merge_settings
    from launcher.preflight.request import Purpose
    from launcher.runner.probe_job import probe_request, refuse_unused
    from launcher.schedulers.choice import place_or_refuse

    merged = merge_settings(request, Purpose.PLAN)
    refuse_unused(merged.settings, "calibrate", ("precision", "hardware"))
    if merged.settings.origin("out") != "flags":
        raise Refusal("calibrate needs --out FILE, the hardware file to write.")
    launcher, settings, *_ = place_or_refuse(merged.settings, merged.environment)
    path = Path(settings["out"])
    if path.exists() and not settings["node_rank"]:
        raise Refusal(f"--out {path} exists, and nothing is ever overwritten. Name a new file.")
    if launcher.is_submitted and not settings["hardware"] and settings["device"] != "cpu":
        raise Refusal(
            "A submitted calibration needs --hardware, the card nearest to the cluster's, for its memory size."
        )
    more = {"precision": settings.values.get("precision"), "hardware": settings["hardware"], "out": f"{path}.run"}
    if launcher.is_submitted:
        more["wait"] = True
    if launcher.is_local and "gpus" not in settings:
        more["gpus"] = len(find_gpus().visible) or 2
    return path, probe_request(settings, merged.secrets, CALIBRATION, **more)
