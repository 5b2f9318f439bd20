"""Turns this process into a warm one, for a node's ranks or for its launcher."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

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
        return process.serve(_plan_trainer(job), adopt)
    script, code = target[1], SavedCode.of(job_file.parent)
    folders = [os.path.dirname(os.path.realpath(script)) if script.startswith("/") else os.getcwd()]
    if job.get("accelerate_keys", {}).get("distributed_type") == "DEEPSPEED":
        folders.append(os.getcwd())
    sys.path[:0] = folders
    sys.argv = [script, *target[3:]]
    if code:
        from ..scripts.frozen.files import reserve_covers

        reserve_covers()
    plan = plan_script(script, code)
    if job["backend"] == "deepspeed" and plan.optional:
        # ZeRO imports this only to look at it, and with it torch's whole compiler.
        muon = "import deepspeed.runtime.zero.muon.muon_optimizer"
        plan = plan._replace(optional=[*plan.optional, *_probing_of_deepspeed(job), muon])
    request = process.serve(plan, adopt)
    for folder in folders:
        sys.path.remove(folder)
    return request


def _plan_trainer(job: dict[str, Any]) -> Plan:
    # torch's optimizers import its compiler as they are made.
    modules = [client.TRAINER, f"{_ENGINES}.{job['backend']}", "torch._dynamo"]
    return Plan([f"import {module}" for module in modules], optional=_probing_of_deepspeed(job))


def _probing_of_deepspeed(job: dict[str, Any]) -> list[str]:
    """Return the import by which DeepSpeed examines the CPU, which takes most of a second."""
    is_needed = job["backend"] == "deepspeed" and job["device"] == "cpu"
    return ["from deepspeed.ops import __compatible_ops__"] if is_needed else []
