"""Turns the ranks' raw timings into a proxy's results, and into a timeline that Perfetto opens."""

import math
from collections import defaultdict
from statistics import mean, median
from typing import Any

# A rank is a straggler if its computation overruns the typical rank's by this share of an iteration.
_STRAGGLER_SHARE = 0.05


def bus_bytes(kind: str, passed_in: int, ranks: int) -> float:
    """Return the bytes that cross each rank's link, as NCCL's own benchmarks count them."""
    others = (ranks - 1) / ranks
    return passed_in * {"all_reduce": 2 * others, "all_gather": ranks - 1}.get(kind, others)


def summarise(reports: list[dict[str, Any]]) -> dict[str, Any]:
    slowest = sorted(map(max, zip(*(report["iterations_s"] for report in reports), strict=True)))
    typical = median(slowest)
    overruns = [report["computed_s"] - report["compute_s"] for report in reports]
    ranks = [
        {key: report[key] for key in ("host", "compute_s", "computed_s", "exposed_s", "ops")}
        | {"iteration_s": median(report["iterations_s"])}
        for report in reports
    ]
    return {
        "iteration_s": {"median": typical, "p95": slowest[math.ceil(0.95 * len(slowest)) - 1]},
        "compute_s": mean(report["computed_s"] for report in reports),
        "exposed_s": mean(report["exposed_s"] for report in reports),
        "messages": _by_kind_and_group(reports),
        "stragglers": [
            r for r, overrun in enumerate(overruns) if overrun - median(overruns) > _STRAGGLER_SHARE * typical
        ],
        "ranks": ranks,
    }


def _by_kind_and_group(reports: list[dict[str, Any]]) -> list[dict[str, Any]]:
    found = defaultdict(list)
    for report in reports:
        for row in report["messages"]:
            found[row["kind"], row["group"]].append(row)
    rows = []
    for (kind, group), each in found.items():
        is_collective = kind not in ("send", "recv")
        # The last rank to arrive waits for nobody, so its time is the message's own.
        alone = min(each, key=lambda row: row["alone_s"] / row["bytes"])
        moved = bus_bytes(kind, alone["bytes"], alone["ranks"])
        rows.append(
            {
                "kind": kind,
                "group": group,
                "ranks": each[0]["ranks"] if is_collective else 2,
                **{key: max(row[key] for row in each) for key in ("count", "bytes")},
                "exposed_s": mean(row["exposed_s"] for row in each),
                "time_s": alone["alone_s"] if is_collective else None,
                "bus_gb_s": moved / alone["alone_s"] / 1e9 if is_collective and moved else None,
            }
        )
    return rows


def timeline(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the ranks' spans in Chrome's trace format, with a track for each rank."""
    events: list[dict[str, Any]] = []
    for rank, report in enumerate(reports):
        place = {"pid": rank, "tid": 0}
        if report["spans"]:
            events.append(
                {**place, "ph": "M", "name": "process_name", "args": {"name": f"rank {rank} on {report['host']}"}}
            )
        events += (
            {**place, "ph": "X", "name": name, "ts": 1e6 * start, "dur": 1e6 * (end - start), "args": {"bytes": size}}
            for name, size, start, end in report["spans"]
        )
    return {"traceEvents": events, "displayTimeUnit": "ms"}
