"""Predicts the memory and time of other settings from those that were rehearsed, to choose what to rehearse next."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from launcher.backends.footprint import States, zero_states
from launcher.rehearsal.result import Result
from launcher.rehearsal.timing import step_seconds
from launcher.units import GIB

# Until both have been rehearsed, recomputation is taken to leave this share of the activations.
_RECOMPUTED_SHARE = 0.15
_WORK_WITH_RECOMPUTING = 4 / 3
_OPTIMIZER_BYTES = 12
# For each weight, an update on the host reads and writes about this many bytes of state, gradient and copies.
_UPDATE_BYTES = 34


class Choice(NamedTuple):
    nodes: int
    gpus: int
    zero: int
    offload: str
    recompute: str
    batch: int
    accum: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus


class Forecast(NamedTuple):
    fullness: float
    host_fullness: float
    step_time_s: float


def choice_of(result: Result) -> Choice:
    job, settings = result.job, result.record["settings"]
    batch = settings["batch"], settings["accum"]
    return Choice(job.nodes, job.gpus, job.zero, job.offload, settings["recompute"], *batch)


def forecast(choice: Choice, known: Sequence[Result]) -> Forecast:
    nearest = min(known, key=lambda result: _distance(choice, choice_of(result)))
    base, peaks, hardware = choice_of(nearest), Counter(nearest.record["peaks"]), nearest.hardware
    (on_gpu, on_host), (was_on_gpu, was_on_host) = _states(choice, nearest), _states(base, nearest)
    in_passes = max(peaks["forward"], peaks["backward"]) + _activations(choice, known) - _activations(base, [nearest])
    # The update's own buffers are as large as the share of the optimizer that the GPU holds.
    in_update = max(0, peaks["optimizer"] - sum(was_on_gpu)) * on_gpu.optimizer / (was_on_gpu.optimizer or math.inf)
    peak = sum(on_gpu) + max(max(in_passes, peaks["evaluation"]) - sum(was_on_gpu), in_update)
    needed = peak * nearest.record["least_reserved_bytes"] / nearest.record["peak_bytes"]
    needed += nearest.needed_bytes - nearest.record["least_reserved_bytes"]
    host = sum(nearest.host_parts.values()) + on_host - was_on_host
    seconds = _seconds(choice, nearest) - _seconds(base, nearest) + (nearest.step_time_s or 0)
    return Forecast(needed / (hardware.memory_gib * GIB), host / (hardware.host_memory_gib * GIB), seconds)


def _distance(one: Choice, other: Choice) -> tuple[int, ...]:
    differences = (one.zero == 3) != (other.zero == 3), one.offload != other.offload, one.zero != other.zero
    return *differences, one.recompute != other.recompute, abs(one.ranks - other.ranks), abs(one.batch - other.batch)


def _states(choice: Choice, result: Result) -> tuple[States, float]:
    """Return the bytes of the model's states on one GPU, and on one host."""
    model = result.record["model"]
    whole = States(model["weight_bytes"], model["trainable_bytes"], _OPTIMIZER_BYTES * model["trainable_parameters"])
    if result.job.backend == "fsdp":
        whole = whole._replace(optimizer=2 * model["trainable_bytes"])
    states = zero_states(1, choice.zero, choice.ranks, whole)
    on_gpu = states
    if choice.offload != "none":
        on_gpu = States(states.parameters, states.gradients * (choice.zero < 2), 0)
    if choice.offload == "all":
        on_gpu = States(0, 0, 0)
    return on_gpu, (sum(states) - sum(on_gpu)) * choice.gpus


def _activations(choice: Choice, known: Sequence[Result]) -> float:
    def nearness(result: Result) -> tuple[bool, int]:
        return choice_of(result).recompute != choice.recompute, abs(choice_of(result).batch - choice.batch)

    nearest = min(known, key=nearness)
    base = choice_of(nearest)
    size = float(nearest.record["most_activation_bytes"] * choice.batch / base.batch)
    if base.recompute == choice.recompute:
        return size
    return size * _RECOMPUTED_SHARE if choice.recompute == "full" else size / _RECOMPUTED_SHARE


def _seconds(choice: Choice, result: Result) -> float:
    base, model, measured = choice_of(result), result.record["model"], Counter(result.record["work"])
    redone = _WORK_WITH_RECOMPUTING ** ((choice.recompute == "full") - (base.recompute == "full"))
    samples = choice.batch * choice.accum / (base.batch * base.accum)
    work = {name: size * redone * samples for name, size in measured.items() if "flops" in name or "traffic" in name}
    work["kernels"] = measured["kernels"] * redone * choice.accum / base.accum
    # Each micro-batch loads the weights again, however few its tokens.
    work["half_short_flops"] = work.get("half_short_flops", 0) + 6 * model["parameters"] * (choice.accum - base.accum)
    rounds = model["trainable_bytes"] * (choice.accum + 1 if choice.zero >= 2 else 2)
    if choice.zero == 3:
        rounds += 2 * model["weight_bytes"] * choice.accum
    if choice.ranks > 1:
        key = f"all_gather {choice.ranks} {choice.nodes}"
        work |= {f"messages {key}": 1, f"message_bytes {key}": rounds}
    if choice.offload != "none":
        work["host_bytes"] = _UPDATE_BYTES * model["trainable_parameters"] / choice.ranks
        moved = model["trainable_bytes"] + 2 * model["weight_bytes"] * (choice.offload == "all")
        work["host_link_bytes"] = moved * (choice.accum + 1) / choice.ranks
    return sum(step_seconds(work, result.job.changed(gpus=choice.gpus), result.hardware).values())
