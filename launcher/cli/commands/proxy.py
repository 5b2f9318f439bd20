"""Implements `gptlaunch proxy`."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from launcher.cli.options.job_options import JobCommand
from launcher.cli.terminal import output
from launcher.cli.terminal.describe import duration
from launcher.problems import Refusal
from launcher.units import counted

if TYPE_CHECKING:
    from launcher.preflight.request import Request

_COUNT = click.IntRange(1, 10**6)


@click.command(cls=JobCommand)
@click.argument("proxy_name", metavar="NAME")
@click.option("--scale", type=float, default=1.0, help="Multiply every size and compute time by this.")
@click.option("--iterations", type=_COUNT, metavar="N", help="Timed iterations. [the proxy's own]")
@click.option(
    "--warmup", type=click.IntRange(0, 10**6), metavar="N", help="Untimed iterations first. [the proxy's own]"
)
@click.option("--micro-batches", type=_COUNT, metavar="N", help="Another name for --accum.")
@click.option("--check", is_flag=True, help="First verify the values that every message delivers.")
@click.option("--dry-run", is_flag=True, help="Give counts and bytes without starting a rank.")
@output.json_option
def proxy(
    request: "Request", proxy_name: str, micro_batches: int | None, dry_run: bool, as_json: bool, **own: Any
) -> int:
    """Time a job's communication without its model: send its messages, and sleep where it would compute.

    NAME is `job`, for the job that the options describe, or one of resnet50, resnet152, resnet152-scal, bert-large,
    gpt2-large, cosmoflow, dlrm, gpt3, gpt3-moe, gpt3-one-step and gpt3-moe-one-step. Those take --pp, --mp, --layers,
    --experts and --accum where they have them, and the options that say where to launch.
    """
    from launcher.cli.terminal.display import Terminal
    from launcher.preflight.check import check_job
    from launcher.preflight.request import Purpose
    from launcher.proxy.program import tally
    from launcher.runner.launch import launch
    from launcher.runner.proxy_setup import ProxyOptions, bytes_needed, check_buffers, set_up_proxy

    options = ProxyOptions(**own)
    if not 0 < options.scale < math.inf:
        raise Refusal(f"--scale must be a number above 0, not {options.scale}.")
    if micro_batches:
        request = request._replace(flags={**request.flags, "accum": micro_batches})
    spec, probe = set_up_proxy(request, proxy_name, options)
    firsts = [spec.first_rank_like(rank) for rank in range(spec.world_size)]
    tallies, needed = {}, 0
    for first in dict.fromkeys(firsts):
        ops = spec.program(first)
        tallies[first] = tally(ops)
        needed = max(needed, bytes_needed(ops, spec))
    summary = {"name": spec.name, "world_size": spec.world_size, "scale": spec.scale, "buffer_bytes": needed}
    with check_job(probe, Purpose.DRY_RUN if dry_run else Purpose.RUN) as checked:
        too_large = check_buffers(checked, spec, needed)
        if dry_run:
            warnings = [*checked.warnings, *map(str, too_large)]
            output.warn(*warnings)
            output.result({**summary, "ranks": [tallies[first] for first in firsts], "warnings": warnings})
            if not as_json:
                _show_tallies([tallies[first] for first in firsts])
            return 0
        if too_large:
            raise Refusal(*too_large)
        output.say(f"proxy   {spec.name} at scale {spec.scale:g}: {counted(spec.iterations, 'iteration')}")
        launched = launch(checked, Terminal(is_brief=True))
    results = launched.folder.path / "proxy.json"
    found = json.loads(results.read_text()) if launched.outcome.state == "completed" else {}
    output.result({**summary, **launched.to_json(), **found})
    if found and not as_json:
        _show_results(found, results)
    return launched.outcome.exit_code


def _size(count: float) -> str:
    for unit, length in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= length:
            return f"{count / length:,.1f} {unit}"
    return f"{count:,.1f} B"


def _show_tallies(ranks: list[dict[str, Any]]) -> None:
    kinds = [kind for kind in ranks[0]["ops"] if any(rank["ops"][kind]["count"] for rank in ranks)]
    alike: dict[str, list[int]] = {}
    for number, rank in enumerate(ranks):
        alike.setdefault(json.dumps(rank), []).append(number)
    rows = []
    for first, *others in alike.values():
        label = f"{first} and {len(others):,} more" if others else str(first)
        cells = [f"{op['count']:,} with {_size(op['bytes'])}" for op in map(ranks[first]["ops"].get, kinds)]
        rows.append([label, duration(ranks[first]["compute_s"]), *cells])
    output.table(("rank", "compute", *kinds), rows)
    output.say("Per iteration. Bytes are what the rank passes in.")


def _show_results(found: dict[str, Any], path: Path) -> None:
    times = found["iteration_s"]
    output.say(
        f"\nIteration, on the slowest rank: median {duration(times['median'])}, p95 {duration(times['p95'])}", bold=True
    )
    output.say(
        f"On the mean rank: {duration(found['compute_s'])} of compute, "
        f"{duration(found['exposed_s'])} of exposed communication\n"
    )
    rows = [
        [
            row["kind"],
            row["group"],
            f"{row['ranks']:,}",
            f"{row['count']:,}",
            _size(row["bytes"]),
            duration(row["exposed_s"]),
            duration(row["time_s"]) if row["time_s"] else "-",
            f"{row['bus_gb_s']:.3g}" if row["bus_gb_s"] else "-",
        ]
        for row in found["messages"]
    ]
    output.table(("message", "group", "ranks", "count", "bytes", "exposed", "alone", "bus GB/s"), rows)
    late = [f"rank {rank} on {found['ranks'][rank]['host']}" for rank in found["stragglers"]]
    output.say(f"\nStragglers: {', '.join(late[:8]) or 'none'}")
    if found["messages_checked"] is not None:
        output.say(f"All {found['messages_checked']:,} messages delivered the right values.")
    output.say(f"Timeline, for Perfetto: {path.with_name('timeline.json')}")
