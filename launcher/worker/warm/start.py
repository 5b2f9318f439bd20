"""Turns this process into a warm one, for a node's ranks or for its launcher."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ...store.code.saved import SavedCode
from . import client, launchers
from .importing import WarmProcess
from .plan import Plan, plan_script
from .serving import Request

_ENGINES = "launcher.worker.engines"


def serve_launchers(listener: int, module: str) -> int:
    def adopt(request: Request) -> None:
        for number, descriptor in enumerate(request.descriptors):
            os.dup2(descriptor, number)
        request.close_descriptors()

    request = WarmProcess(client.LAUNCHER, listener).serve(Plan(launchers.statements_for(module)), adopt)
    return launchers.run(request.target[0], request.target[1:])


def serve_ranks(listener: int, target: Sequence[str], adopt: Callable[[Request], None]) -> Request:
    """Return only in a fork that is to run a rank."""
    process, job_file = WarmProcess(client.RANKS, listener), Path(os.environ["GPTLAUNCH_JOB"])
    job = json.loads(job_file.read_bytes())
    if target[0] != "script":
        return process.serve(_plan_trainer(job["backend"], job["device"]), adopt)
    script, code = target[1], SavedCode.of(job_file.parent)
    folders = [os.path.dirname(os.path.realpath(script)) if script.startswith("/") else os.getcwd()]
    if job.get("accelerate_keys", {}).get("distributed_type") == "DEEPSPEED":
        folders.append(os.getcwd())
    sys.path[:0] = folders
    sys.argv = [script, *target[3:]]
    if code:
        from ..scripts.frozen.files import reserve_covers

        reserve_covers()
    request = process.serve(plan_script(script, code), adopt)
    for folder in folders:
        sys.path.remove(folder)
    return request


def _plan_trainer(backend: str, device: str) -> Plan:
    # torch's optimizers import its compiler as they are made.
    modules = [client.TRAINER, f"{_ENGINES}.{backend}", "torch._dynamo"]
    return Plan([f"import {module}" for module in modules])
