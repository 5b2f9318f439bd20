"""Divides the time of the steps in a trace of torch's profiler among products, attention, messages, data and the rest.

On a GPU the kernels count, and on a CPU the operators. Each moment counts once, so a message that travels behind
other work takes no time.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from launcher.store.run.profile import PARTS

# The names of the ranges that the loop marks.
STEP = "gptlaunch step"
DATA = "gptlaunch data"
# Where several go on at once, the first of these counts. Attention holds products of its own.
_PRECEDENCE = ("attention", "products", "rest", "messages", "data")
_KERNELS = {
    "messages": re.compile(r"nccl", re.IGNORECASE),
    "attention": re.compile(r"flash|fmha|attention|sdpa", re.IGNORECASE),
    "products": re.compile(r"gemm|gemv|nvjet|cublas|cutlass|xmma", re.IGNORECASE),
}
_OPERATORS = {
    "messages": re.compile(r"^(gloo:|c10d::|_c10d_functional::)"),
    "attention": re.compile(r"^aten::.*attention"),
    "products": re.compile(r"^(aten::(mm|addmm_?|bmm|_grouped_mm)|mkldnn::_linear.*)$"),
    "rest": re.compile(r"^aten::"),
}


def seconds_by_part(events: Iterable[Mapping[str, Any]], *, on_gpu: bool) -> dict[str, float]:
    """Return each part's seconds, summed over the steps. `events` are in Chrome's trace format, in microseconds."""
    edges = []
    for event in events:
        if event.get("ph") == "X" and (part := _part_of(event, on_gpu)):
            edges += [(event["ts"], part, 1), (event["ts"] + event["dur"], part, -1)]
    seconds, under_way, since = dict.fromkeys(PARTS, 0.0), Counter[str](), 0.0
    for moment, part, change in sorted(edges):
        if under_way[STEP]:
            busy_with = next((name for name in _PRECEDENCE if under_way[name]), "rest")
            seconds[busy_with] += (moment - since) / 1e6
        under_way[part] += change
        since = moment
    return seconds


def _part_of(event: Mapping[str, Any], on_gpu: bool) -> str | None:
    name, category = event["name"], event.get("cat")
    if category == "user_annotation" and name in (STEP, DATA):
        return STEP if name == STEP else "data"
    if not on_gpu:
        return _first_match(_OPERATORS, name)
    if category in ("kernel", "gpu_memcpy", "gpu_memset"):
        return _first_match(_KERNELS, name) or "rest"
    return None


def _first_match(patterns: Mapping[str, re.Pattern[str]], name: str) -> str | None:
    return next((part for part, pattern in patterns.items() if pattern.search(name)), None)
