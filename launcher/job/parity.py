"""Defines how closely a run must follow the single-process fp32 loop, for `smoke` and the test matrix alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from launcher.job.spec import Job


class Differences(NamedTuple):
    loss: float
    # This difference is relative to the reference's norm.
    grad_norm: float


def allowed(job: Job) -> Differences:
    if job.precision == "fp32" and job.optimizer == "adamw":
        return Differences(1e-4, 1e-3)
    return Differences(2e-2, 5e-2)


def largest_differences(run: Sequence[Mapping[str, Any]], reference: Sequence[Mapping[str, Any]]) -> Differences:
    """Return the largest differences over all steps. A value that is missing or not finite makes one infinite."""
    losses, norms = [], []
    for ours, theirs in zip(run, reference, strict=True):
        losses.append(_gap(ours["loss"], theirs["loss"]))
        norms.append(_gap(ours["grad_norm"], theirs["grad_norm"], unit=theirs["grad_norm"] or 1))
    return Differences(max(losses), max(norms))


def _gap(ours: float | None, theirs: float, unit: float = 1) -> float:
    if ours is None:
        return math.inf
    gap = abs(ours - theirs) / unit
    return math.inf if math.isnan(gap) else gap
