"""Builds the job that launches a probe: one of our own modules, on a job's ranks, without a model."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import launcher
from launcher.job.options import OPTIONS
from launcher.job.settings import Settings
from launcher.preflight.placement import shares_files
from launcher.preflight.request import Request
from launcher.problems import Problem, Refusal, flag
from launcher.schedulers import all_queues

LAUNCH_OPTIONS = (
    *("gpus", "nodes", "hang_timeout", "grace"),
    *(name for name, option in OPTIONS.items() if option.section in ("Launch", "Containers")),
    *(name for kind in all_queues() for name in kind.submission_options),
)


def refuse_unused(settings: Settings, command: str, also_used: Iterable[str]) -> None:
    used = {*LAUNCH_OPTIONS, *also_used}
    problems = list(settings.problems)
    unused = [flag(name) for name in settings.values if name not in used and settings.origin(name) == "flags"]
    if unused:
        problems.append(Problem(f"{command} has no use for {', '.join(unused)}. Leave it out."))
    if not shares_files(settings, os.environ):
        problems.append(
            Problem(f"{command} reads its run's folder, so it cannot go through Kubernetes. Run it in a Pod.")
        )
    if problems:
        raise Refusal(*problems)


def probe_request(settings: Settings, secrets: Mapping[str, str], module: str, **more: Any) -> Request:
    """Return the request that runs `module`, which is one of `PROBES`.

    A probe gets the same checks, schedulers and supervision as any other job.
    """
    flags = {
        # A probe's backend only decides that torchrun starts it.
        "backend": "fsdp",
        "precision": "fp32",
        **{name: settings[name] for name in LAUNCH_OPTIONS if name in settings},
        "script": module,
        # The folder above our package, so that a user's own launcher.py cannot shadow it.
        "workdir": str(Path(launcher.__file__).parents[1]),
        # torch's warnings would drown the probe's few lines.
        "env": [*settings["env"], "PYTHONWARNINGS=ignore"],
    }
    return Request(flags | more, secrets=secrets)
