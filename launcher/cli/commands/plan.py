"""Implements `gptlaunch plan`."""

import contextlib
import shlex
from typing import TYPE_CHECKING, Any

import click

from launcher.cli.options.job_options import JobCommand
from launcher.cli.terminal import output
from launcher.cli.terminal.describe import describe_job, duration
from launcher.preflight.request import arguments_with
from launcher.problems import Refusal
from launcher.results.formats import gibibytes
from launcher.units import GIB, counted

if TYPE_CHECKING:
    from launcher.plan.estimate import Estimate
    from launcher.preflight.check import CheckedJob
    from launcher.preflight.request import Request


_COMMON = {
    "--preset NAME": "A published model's shape: see `gptlaunch presets`.",
    "--model NAME": "Or a Hugging Face model's, by name or config.json.",
    "--gpus N, --nodes N": "GPUs on each node, and nodes.",
    "--hardware NAME": "The card, such as h100-80gb. [this machine's]",
    "--tokens N": "The job's length, such as 10B.",
}


@click.command(cls=JobCommand, common=_COMMON)
@click.option("--search", is_flag=True, help="Rank the backends, layouts and memory savers that you left open.")
@click.option("--top", type=click.IntRange(0), default=10, metavar="N", help="Layouts to list; 0 lists all. [10]")
@output.json_option
def plan(request: "Request", search: bool, top: int, as_json: bool) -> None:
    """Predict whether a job fits, and how long it takes. It needs no GPU, and exits 0 also if the job does not fit.

    \b
    gptlaunch plan --preset llama3.1-8b --gpus 8 --zero 3 --hardware h100-80gb
    gptlaunch plan --search --preset llama3.1-70b -g 8 -n 8 --hardware h100-80gb

    A --script without --model is rehearsed: see `gptlaunch rehearse --help`.
    GPU times describe well-tuned trainers on that hardware. They are not measurements of gptlaunch's own.
    """
    from launcher.preflight.check import check_job
    from launcher.preflight.request import Purpose
    from launcher.preflight.resources.fit import NeedsRehearsal

    estimate = None
    with contextlib.suppress(NeedsRehearsal), check_job(request, Purpose.SEARCH if search else Purpose.PLAN) as checked:
        estimate = checked.estimate
    if estimate is None:
        _plan_by_rehearsal(request, search)
        return
    warnings = list(checked.warnings)
    if not checked.job.hardware and checked.job.device == "cuda" and not checked.machine.gpus.visible:
        warnings.append(f"This machine has no GPU, so the plan is for a {estimate.hardware.name}. See --hardware.")
    output.warn(*warnings)
    found = _search(checked, request, top) if search else {}
    output.result({**estimate.to_json(), **found, "job": checked.job.to_json(), "warnings": warnings})
    if as_json:
        return
    if found.get("layouts"):
        _show_layouts(found, has_experts=bool(checked.job.experts))
    _show_estimate(estimate)
    if search:
        _show_advice(found)


def _plan_by_rehearsal(request: "Request", search: bool) -> None:
    from launcher.cli.terminal.display import Terminal
    from launcher.cli.terminal.rehearsal import answer_as_json, show_answer
    from launcher.rehearsal.result import FITS
    from launcher.rehearsal.session import answer, limits_from

    output.say("The script brings its own model, so it is rehearsed.")
    found = answer(request, limits_from(), Terminal(), searches=search)
    if not found.result.has_figures:
        raise Refusal(
            f"The rehearsal's outcome is '{found.result.outcome}': {found.result.error} "
            "`gptlaunch rehearse` shows more, and --model has the plan made by formulas."
        )
    show_answer(found, request)
    output.result({"fits": found.outcome == FITS, **answer_as_json(found)})


def _search(checked: "CheckedJob", request: "Request", top: int) -> dict[str, Any]:
    assert checked.search is not None
    layouts = checked.search.ranked[0]
    listed = [
        {
            **layout.estimate.to_json(),
            **_chosen(layout.estimate),
            "needed_bytes": layout.estimate.memory.needed,
            "args": arguments_with(request, layout.choices),
        }
        for layout in layouts[: top or None]
    ]
    found: dict[str, Any] = {"layouts": listed, "layouts_that_fit": len(layouts)}
    if not layouts:
        fewest = checked.search.on_fewest_gpus()
        if fewest is None:
            found.update(fewest_nodes=None, fewest_gpus=None, args=None)
        else:
            found["fewest_nodes"] = fewest["nodes"]
            found["fewest_gpus"] = fewest["nodes"] * fewest.get("gpus", checked.job.gpus)
            found["args"] = arguments_with(request, fewest)
    return found


def _chosen(estimate: "Estimate") -> dict[str, Any]:
    return {
        name: getattr(estimate.job, name)
        for name in (
            "backend",
            "mp",
            "pp",
            "cp",
            "dp",
            "ep",
            "zero",
            "batch",
            "accum",
            "recompute",
            "sequence_parallel",
            "interleave",
        )
    }


def _show_estimate(estimate: "Estimate") -> None:
    from launcher.preflight.resources.fit import describe_assumptions, describe_need

    job, figures = estimate.job, estimate.to_json()
    unit = "rank" if job.device == "cpu" else "GPU"
    total = figures["memory_bytes"]["total"]
    output.say("\n".join(describe_job(job)))
    output.bars(f"Memory of the fullest {unit}: {gibibytes(total)}", estimate.memory.parts, total, gibibytes)
    if job.offload != "none":
        on_host = figures["host_memory_bytes"]["total"]
        output.bars(f"Memory of its host: {gibibytes(on_host)}", estimate.memory.host_parts, on_host, gibibytes)
    output.bars(f"One step: {duration(estimate.step_time_s)}", estimate.seconds, estimate.step_time_s, duration)
    output.say(f"\n{_verdict(estimate)}: it needs {describe_need(estimate)}.", bold=True)
    if job.device != "cpu" and total - estimate.memory.needed >= GIB:
        output.say("That is less than the total above, as the allocator gives most of its cache back when it must.")
    if (copy := estimate.memory.checkpoint_copy) >= GIB:
        output.say(
            f"While a checkpoint is written, its copy takes {gibibytes(copy)} of each host's memory, if it is spare."
        )
    if assumed := describe_assumptions(job):
        output.say(f"That assumes {assumed}. LoRA and quantized weights need less.")
    if job.experts and job.ep * job.mp > 1:
        output.say("That assumes an even load on the experts. A rank with busy ones needs more memory and time.")
    output.say(
        f"{figures['tokens_per_s']:,.0f} tokens/s at {figures['mfu']:.0%} MFU. {counted(job.steps, 'step')}: "
        f"{duration(job.steps * estimate.step_time_s)}, {figures['gpu_hours']:,.1f} {unit}-hours."
    )
    low_s, high_s = estimate.step_time_range_s
    output.say(
        f"Trainers differ: expect {duration(low_s)} to {duration(high_s)} a step, "
        f"and {duration(job.steps * low_s)} to {duration(job.steps * high_s)} in all."
    )
    if job.layout.nodes_crossed(job.layout.expert) > 1:
        output.say("The experts' tokens cross nodes. Published runs that do so with DeepEP were about 4 times faster.")
    caveat = "describe a well-tuned trainer, and are not measurements of gptlaunch's"
    if job.device == "cpu":
        caveat = "are rough"
    output.say(f"Times on {estimate.hardware.name} {caveat}.")


def _verdict(estimate: "Estimate") -> str:
    from launcher.plan.estimate import ROOMY

    if not estimate.fits:
        return "DOES NOT FIT"
    return "Fits" if estimate.fullness <= ROOMY else "Fits narrowly, and may run out of memory"


def _show_layouts(found: dict[str, Any], *, has_experts: bool) -> None:
    from launcher.plan.estimate import ROOMY
    from launcher.plan.search import TIE

    names = ["backend", "mp", "pp", "interleave", "cp", "dp", "ep", "zero", "batch", "recompute"]
    if all(row["cp"] == 1 for row in found["layouts"]):
        names.remove("cp")
    if not has_experts:
        names.remove("ep")
    rows = [
        [
            *(str(row[name]) for name in names),
            "yes" if row["sequence_parallel"] else "no",
            format(row["step_time_s"], ",.0f" if row["step_time_s"] >= 100 else ".3g"),
            f"{row['mfu']:.0%}",
            f"{row['needed_bytes'] / GIB:.1f}",
        ]
        for row in found["layouts"]
    ]
    output.table((*names, "seq. parallel", "step s", "MFU", "GiB needed"), rows)
    margin = "with room to spare" if found["layouts"][0]["headroom"] >= 1 - ROOMY else "narrowly"
    output.say(f"The best {len(rows):,} of {found['layouts_that_fit']:,} layouts that fit {margin}.")
    output.say(f"Times within {TIE:.0%} of the fastest are a tie, and the simplest of those to run comes first.\n")


def _show_advice(found: dict[str, Any]) -> None:
    if found["layouts"]:
        output.say(f"\nRun the best with:\n  gptlaunch run {shlex.join(found['layouts'][0]['args'])}")
    elif found["fewest_nodes"]:
        nodes = counted(found["fewest_nodes"], "node")
        output.say(f"\nNo layout fits. The fewest GPUs that would do are {found['fewest_gpus']:,}, on {nodes}:")
        output.say(f"  gptlaunch run {shlex.join(found['args'])}")
    else:
        output.say("\nNo layout fits, on these GPUs or on more. Try a shorter --seq, --offload, or larger GPUs.")
