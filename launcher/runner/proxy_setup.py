"""Turns a proxy's name and options into what its ranks will play, and checks that their buffers fit."""

from typing import Any, NamedTuple

from launcher.job.spec import PROXY
from launcher.preflight.check import CheckedJob, check_job
from launcher.preflight.merge_settings import merge_settings
from launcher.preflight.placement import place_or_refuse
from launcher.preflight.request import Purpose, Request
from launcher.problems import Problem, Refusal
from launcher.proxy.program import Op, buffer_bytes
from launcher.proxy.spec import SHAPING, Spec, check_numbers, read_numbers
from launcher.runner.probe_job import probe_request, refuse_unused
from launcher.units import GIB

_JOB_RUNS = {"warmup": 2, "iterations": 10}
# The share of memory that a proxy's buffers may take. The rest is left to torch and the libraries' own buffers.
_USABLE_MEMORY = 0.6


class ProxyOptions(NamedTuple):
    """Holds the options that only `gptlaunch proxy` has. None stands for the proxy's own value."""

    scale: float
    iterations: int | None
    warmup: int | None
    check: bool


def set_up_proxy(request: Request, name: str, own: ProxyOptions) -> tuple[Spec, Request]:
    """Return what the ranks will play, and the job that launches them."""
    merged = merge_settings(request, Purpose.PLAN)
    if name == "job":
        numbers = _numbers_of_job(request)
    else:
        refuse_unused(merged.settings, f"The proxy {name}", SHAPING)
        shaping = {option: merged.settings[option] for option in SHAPING if option in merged.settings}
        if shaping.get("experts") == 0:
            raise Refusal(f"The proxy {name} has no use for --experts 0. Leave it out.")
        numbers = read_numbers(name, shaping)
    settings = place_or_refuse(merged.settings, merged.environment).settings
    spec = Spec(
        name=name,
        numbers=numbers,
        world_size=settings["nodes"] * settings["gpus"],
        scale=own.scale,
        warmup=numbers["warmup"] if own.warmup is None else own.warmup,
        iterations=own.iterations or numbers["iterations"],
        checks_values=own.check,
    )
    if name != "job" and (problems := list(check_numbers(spec, settings["gpus"]))):
        raise Refusal(*problems)
    return spec, probe_request(settings, merged.secrets, PROXY, probe=spec._asdict())


def _numbers_of_job(request: Request) -> dict[str, Any]:
    with check_job(request, Purpose.PLAN) as planned:
        if planned.estimate is None:
            raise Refusal("`proxy job` rehearses the built-in trainer, so it has no use for --script.")
        return {"job": planned.job.to_json(), "hardware": planned.estimate.hardware, **_JOB_RUNS}


def bytes_needed(ops: list[Op], spec: Spec) -> int:
    needed = buffer_bytes(ops)
    if spec.checks_values:
        # Checking holds a fresh copy, and every member's expected values in fp32.
        needed += max(op.values * (8 * len(op.group.ranks) + 24) for op in ops)
    return needed


def check_buffers(checked: CheckedJob, spec: Spec, needed: int) -> list[Problem]:
    job, machine = checked.job, checked.machine
    cards = [gpu.memory_bytes for gpu in machine.gpus.visible if gpu.memory_bytes]
    if job.device != "cpu" and not cards:
        return []
    per_rank = machine.memory_bytes / job.gpus if job.device == "cpu" else min(cards)
    room = _USABLE_MEMORY * per_rank
    if needed <= room:
        return []
    scale = float(f"{0.9 * spec.scale * room / needed:.2g}")
    return [
        Problem(
            f"Each rank's buffers take {needed / GIB:,.1f} GiB, and there is room for {room / GIB:,.1f}.",
            ({"scale": scale},),
        )
    ]
