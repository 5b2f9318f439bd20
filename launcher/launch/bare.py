"""Launches one of our own modules on a job's ranks, without a model: the way that proxies and calibration run."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import launcher
from launcher.job.problems import Refusal, flag
from launcher.job.settings import Settings
from launcher.job.spec import OPTIONS
from launcher.launch.gather import Request

LAUNCH_OPTIONS = (
    *("gpus", "nodes", "hang_timeout", "grace"),
    *(name for name, option in OPTIONS.items() if option.section in ("Launch", "Slurm")),
)


def refuse_unused(settings: Settings, command: str, also_used: Iterable[str]) -> None:
    used = {*LAUNCH_OPTIONS, *also_used}
    unused = [flag(name) for name in settings.values if name not in used and settings.origin(name) == "flags"]
    if settings.problems or unused:
        raise Refusal(
            *settings.problems, *[f"{command} has no use for {', '.join(unused)}. Leave it out."] * bool(unused)
        )


def bare_request(settings: Settings, module: str, order: Any, **more: Any) -> Request:
    """It is a `--script` job, so it gets the same checks, launchers and supervision as any other."""
    flags = {name: settings[name] for name in LAUNCH_OPTIONS if name in settings}
    # From the folder above our package, so that a user's own launcher.py cannot shadow it.
    place = {"script": module, "workdir": str(Path(launcher.__file__).parents[1]), "args": [json.dumps(order)]}
    # torchrun starts it, and the warnings that torch prints would drown its few lines.
    quiet = [*flags.get("env", ()), "PYTHONWARNINGS=ignore"]
    return Request({"backend": "fsdp", "precision": "fp32", **flags, **place, "env": quiet, **more})
