"""Runs a rank of a proxy. Each plays its program, and rank 0 writes `proxy.json` and `timeline.json`."""

import json
import socket
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from launcher.migrations import Format
from launcher.proxy.program import MESSAGES, Op, tally
from launcher.proxy.results import summarise, timeline
from launcher.proxy.spec import Spec
from launcher.store.files import write_json, write_whole
from launcher.worker.probes.executor import Executor
from launcher.worker.probes.probe_ranks import join

_TIMELINE_RANKS = 128
_TIMELINE_SPANS = 20_000


def _messages(ops: Sequence[Op], spent: list[float], alone: list[float]) -> list[dict[str, Any]]:
    """Total the messages by kind and group. A wait's time is shared among the messages that it waited for."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    waiting = defaultdict(list)
    for op, seconds, alone_s in zip(ops, spent, alone, strict=True):
        if op.kind in MESSAGES:
            blank = {"kind": op.kind, "group": op.group.label, "ranks": len(op.group.ranks)}
            row = rows.setdefault((op.kind, op.group.label), blank)
            for key, amount in (("count", 1), ("bytes", op.bytes), ("exposed_s", seconds), ("alone_s", alone_s)):
                row[key] = row.get(key, 0) + amount
            waiting[op.handle].append(row)
        elif op.kind == "wait":
            awaited = waiting.pop(op.handle, [])
            for row in awaited:
                row["exposed_s"] += seconds / len(awaited)
    return list(rows.values())


def _durations(times: list[float]) -> list[float]:
    return [end - start for start, end in pairwise(times)]


def main() -> None:
    folder, ranks = join()
    spec = Spec.of(ranks.job)
    ops = spec.program(ranks.rank)
    executor = Executor(ops, ranks)
    checked = executor.check_values() if spec.checks_values else None
    ranks.barrier()
    for _ in range(spec.warmup):
        executor.run()
    iterations_s, spent, times = [], [0.0] * len(ops), [0.0]
    shown_at = origin = time.perf_counter()
    for number in range(1, spec.iterations + 1):
        # Only the last iteration, which the timeline shows, needs the ranks' clocks lined up.
        if number == spec.iterations:
            ranks.barrier()
            origin = time.perf_counter()
        times = executor.run()
        iterations_s.append(times[-1] - times[0])
        spent = [total + seconds / spec.iterations for total, seconds in zip(spent, _durations(times), strict=True)]
        if times[-1] - shown_at > 5:
            shown_at = times[-1]
            print(f"iteration {number} of {spec.iterations}: {iterations_s[-1]:.4f} s")
    computed_s = sum(seconds for op, seconds in zip(ops, spent, strict=True) if op.kind == "compute")
    spans = [
        (f"{op.kind} {op.group.label or op.handle}".strip(), op.bytes, start - origin, end - origin)
        for op, (start, end) in zip(ops[:_TIMELINE_SPANS], pairwise(times), strict=False)
    ]
    report = {
        **tally(ops),
        "host": socket.gethostname(),
        "iterations_s": iterations_s,
        "computed_s": computed_s,
        "exposed_s": sum(spent) - computed_s,
        "messages": _messages(ops, spent, _durations(executor.run(overlaps=False))),
        "spans": spans if ranks.rank < _TIMELINE_RANKS else [],
        "checked": checked,
    }
    if reports := ranks.gather(report):
        verified = sum(report["checked"] for report in reports) if spec.checks_values else None
        write_json(
            folder.path / "proxy.json",
            {"format": Format.PROXY.version, **summarise(reports), "messages_checked": verified},
        )
        write_whole(folder.path / "timeline.json", json.dumps(timeline(reports)).encode())
    ranks.barrier()


if __name__ == "__main__":
    main()
