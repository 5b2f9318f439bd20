"""Judges a finished miniature against the single-process loop."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from launcher.job.parity import allowed, largest_differences
from launcher.job.spec import Job

# Ten steps at a small learning rate can end a little above where they began, by the luck of the batches.
_ALLOWED_RISE = 0.2


class Verdict(NamedTuple):
    name: str
    passed: bool
    detail: str


def judge(job: Job, run: list[dict[str, Any]], reference: list[dict[str, Any]]) -> Iterator[Verdict]:
    first, last = (math.nan if record["loss"] is None else record["loss"] for record in (run[0], run[-1]))
    is_stable = last <= first + _ALLOWED_RISE
    advice = "" if is_stable else f"; it diverges, so lower --lr {job.lr:g}"
    yield Verdict("the loss does not diverge", is_stable, f"{first:.4f} -> {last:.4g}{advice}")
    for what, found, limit in zip(
        ("loss", "gradient norm"), largest_differences(run, reference), allowed(job), strict=True
    ):
        yield Verdict(
            f"the {what} follows a single process", found <= limit, f"off by {found:.1e}, allowed {limit:.0e}"
        )
