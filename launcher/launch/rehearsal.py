"""From a proxy's name and options to what its ranks will play, and whether their buffers fit."""

from contextlib import ExitStack
from typing import Any

from launcher.job.problems import Problem, Refusal
from launcher.job.settings import Settings
from launcher.launch.bare import refuse_unused
from launcher.launch.gather import Request, settings_of
from launcher.launch.placement import place
from launcher.launch.preflight import Checked, check_job
from launcher.plan.hardware import GIB
from launcher.proxy.program import Op, buffer_bytes
from launcher.proxy.spec import SHAPING, Spec, check_numbers, read_numbers

_JOB_RUNS = {"warmup": 2, "iterations": 10}
# The rest is left to torch, and to the libraries' own buffers.
_USABLE_MEMORY = 0.6


def describe_proxy(request: Request, name: str, own: dict[str, Any], held: ExitStack) -> tuple[Spec, Settings]:
    settings = settings_of(request, held)
    experts = {"experts": own["experts"]} if own["experts"] else {}
    numbers: dict[str, Any]
    if name == "job":
        with check_job(request, "plan") as planned:
            if planned.estimate is None or experts:
                raise Refusal("`proxy job` rehearses the built-in GPT, so it has no use for --script or --experts.")
            numbers = {"job": planned.job.to_json(), "hardware": planned.estimate.hardware, **_JOB_RUNS}
    else:
        refuse_unused(settings, f"The proxy {name}", SHAPING)
        numbers = read_numbers(name, {option: settings[option] for option in SHAPING if option in settings} | experts)
    place(settings)
    warmup, iterations = (numbers[key] if own[key] is None else own[key] for key in ("warmup", "iterations"))
    spec = Spec(name, numbers, settings["nodes"] * settings["gpus"], own["scale"], warmup, iterations, own["check"])
    if problems := [] if name == "job" else list(check_numbers(spec, settings["gpus"])):
        raise Refusal(*problems)
    return spec, settings


def bytes_needed(ops: list[Op], spec: Spec) -> int:
    # Checking holds a fresh copy, and every member's expected values in fp32.
    return buffer_bytes(ops) + spec.checks_values * max(op.values * (8 * len(op.group.ranks) + 24) for op in ops)


def check_buffers(checked: Checked, spec: Spec, needed: int) -> list[Problem]:
    job, machine = checked.job, checked.machine
    cards = [gpu.memory_bytes for gpu in machine.gpus.visible if gpu.memory_bytes]
    if job.device != "cpu" and not cards:
        return []
    room = _USABLE_MEMORY * (machine.memory_bytes / job.gpus if job.device == "cpu" else min(cards))
    if needed <= room:
        return []
    scale = float(f"{0.9 * spec.scale * room / needed:.2g}")
    return [
        Problem(
            f"Each rank's buffers take {needed / GIB:,.1f} GiB, and there is room for {room / GIB:,.1f}.",
            ({"scale": scale},),
        )
    ]
