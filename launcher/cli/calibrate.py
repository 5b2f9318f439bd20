"""`gptlaunch calibrate`."""

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import click

from launcher.cli import output
from launcher.cli.job_options import JobCommand, held_by_command
from launcher.job.problems import Refusal

if TYPE_CHECKING:
    from launcher.launch.gather import Request


@click.command(cls=JobCommand)
@output.json_option
def calibrate(request: "Request", as_json: bool) -> int:
    """Measure this cluster into the hardware file named by --out, for `plan --hardware`.

    It takes --precision and the options that say where to launch. Without --gpus, it uses this machine's GPUs,
    or two CPU processes. The network is measured if there are several nodes.
    """
    from launcher.backends.render import render
    from launcher.cli.launching import launch
    from launcher.cluster.gpus import find_gpus
    from launcher.launch.bare import bare_request, refuse_unused
    from launcher.launch.gather import settings_of
    from launcher.launch.placement import place
    from launcher.launch.preflight import check_job
    from launcher.plan.calibration import calibrated, hardware_file
    from launcher.store.files import write_whole

    settings = settings_of(request, held_by_command())
    refuse_unused(settings, "calibrate", ("precision", "hardware"))
    if settings.origin("out") != "flags":
        raise Refusal("calibrate needs --out FILE, the hardware file to write.")
    path, placement = Path(settings.values.pop("out")), place(settings)
    if path.exists() and not settings["node_rank"]:
        raise Refusal(f"--out {path} exists, and nothing is ever overwritten. Name a new file.")
    if placement.mode == "sbatch" and not settings["hardware"] and settings["device"] != "cpu":
        raise Refusal(
            "A submitted calibration needs --hardware, the card nearest to the cluster's, for its memory size."
        )
    more = {"precision": settings.values.get("precision"), "hardware": settings["hardware"], "out": f"{path}.run"}
    more |= {"wait": True} if placement.mode == "sbatch" else {}
    if placement.mode == "local" and "gpus" not in settings:
        more["gpus"] = len(find_gpus().visible) or 2
    with check_job(bare_request(settings, "launcher.worker.calibrate", None, **more), "run") as checked:
        output.say(f"Measuring on {output.counted(checked.job.world_size, 'rank')}")
        code, launched = launch(checked, render(checked.job, checked.site), describes=False)
    if code or checked.job.node_rank:
        output.result(launched)
        return code
    measured = json.loads(Path(launched["out"], "calibration.json").read_text())
    hardware, left = calibrated(checked.target.hardware, checked.job, measured)
    write_whole(path, hardware_file(hardware, left).encode())
    # The other nodes of a --node-rank launch may still be reading it.
    if placement.mode != "part":
        shutil.rmtree(launched["out"])
    output.result({"out": str(path), "hardware": hardware._asdict(), "not_measured": left})
    output.say(f"{path.read_text()}\nPlan with: gptlaunch plan --hardware {path}")
    return 0
