"""How closely a run must follow the single-process fp32 loop. `smoke` and the test matrix share these limits."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from launcher.job.spec import Job


class Differences(NamedTuple):
    loss: float
    # Relative to the reference's norm.
    grad_norm: float


def allowed(job: Job) -> Differences:
    if job.precision == "fp32" and job.optimizer == "adamw":
        return Differences(1e-4, 1e-3)
    return Differences(2e-2, 5e-2)


def largest_differences(run: Sequence[Mapping[str, Any]], reference: Sequence[Mapping[str, Any]]) -> Differences:
    """Infinite if either side has a value that is missing or not finite."""

    def largest(key: str, relative: bool) -> float:
        gaps = [
            float("inf") if ours[key] is None else abs(ours[key] - theirs[key]) / (theirs[key] or 1 if relative else 1)
            for ours, theirs in zip(run, reference, strict=True)
        ]
        return max(gap if gap == gap else float("inf") for gap in gaps)

    return Differences(largest("loss", False), largest("grad_norm", True))
