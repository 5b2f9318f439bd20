"""Turns the options of `calibrate` into the job that measures the cluster."""

from pathlib import Path

from launcher.hosts.gpus import find_gpus
from launcher.job.spec import CALIBRATION
from launcher.preflight.merge_settings import merge_settings
from launcher.preflight.placement import place_or_refuse
from launcher.preflight.request import Purpose, Request
from launcher.problems import Refusal
from launcher.runner.probe_job import probe_request, refuse_unused
from launcher.schedulers.base.scheduler import Queue
from launcher.schedulers.local import Local


def set_up_calibration(request: Request) -> tuple[Path, Request]:
    """Return the hardware file to write, and the job that measures it."""

    merged = merge_settings(request, Purpose.PLAN)
    refuse_unused(merged.settings, "calibrate", ("precision", "hardware"))
    if merged.settings.origin("out") != "flags":
        raise Refusal("calibrate needs --out FILE, the hardware file to write.")
    scheduler, settings, *_ = place_or_refuse(merged.settings, merged.environment)
    path = Path(settings["out"])
    if path.exists() and not settings["node_rank"]:
        raise Refusal(f"--out {path} exists, and nothing is ever overwritten. Name a new file.")
    if isinstance(scheduler, Queue) and not settings["hardware"] and settings["device"] != "cpu":
        raise Refusal(
            "A submitted calibration needs --hardware, the card nearest to the cluster's, for its memory size."
        )
    more = {"precision": settings.values.get("precision"), "hardware": settings["hardware"], "out": f"{path}.run"}
    if isinstance(scheduler, Queue):
        more["wait"] = True
    if isinstance(scheduler, Local) and "gpus" not in settings:
        more["gpus"] = len(find_gpus().visible) or 2
    return path, probe_request(settings, merged.secrets, CALIBRATION, **more)
