"""Implements `gptlaunch compare`."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from launcher.cli.options.job_options import JobCommand
from launcher.cli.options.usage import describe_usage_error
from launcher.cli.terminal import output
from launcher.job.values import PATH
from launcher.problems import Refusal, brief
from launcher.units import counted

if TYPE_CHECKING:
    from launcher.preflight.request import Request
    from launcher.results.comparison import Comparison
    from launcher.results.ranking import Verdict
    from launcher.results.variants import Variant

_REASONS = {
    "val_loss": "which has the lowest validation loss",
    "loss": "which has the lowest loss at its last step",
    "tokens_per_s": "which is the fastest, as the variants all train the same thing",
    "step_time_s": "which has the shortest step, as the variants all train the same thing",
}


@click.command(cls=JobCommand)
@click.option("--vary", "axes", multiple=True, metavar="NAME=A,B", help="Try each value. Several multiply.")
@click.option("--variant", "listed", multiple=True, metavar='"FLAGS"', help="Try these flags together. Repeatable.")
@click.option("--dry-run", is_flag=True, help="List the variants and check them; run none.")
@output.json_option
def compare(request: "Request", axes: tuple[str, ...], listed: tuple[str, ...], dry_run: bool, as_json: bool) -> int:
    """Run variants of one job, one after another, and print their speed, memory and loss in one table.

    \b
    gptlaunch compare -g 2 --vary backend=deepspeed,fsdp --vary zero=1,3
    gptlaunch compare --job job.toml --steps 200 --vary lr=1e-4,3e-4,1e-3
    gptlaunch compare -g 2 --variant "--mp 2" --variant "--backend fsdp --zero 3"

    With neither option, it tries each backend. If it is interrupted, the same command continues it.
    Exits 0 if any variant completes, 1 if none does, and 2 if all are refused.
    """
    from launcher.preflight.request import Purpose
    from launcher.results.comparison import Comparison, default_path
    from launcher.results.variants import check_all, expand

    variants, warnings = expand(request, axes, [*map(_read_variant, listed)])
    variants, held = check_all(variants, Purpose.DRY_RUN if dry_run else Purpose.RUN)
    if all(variant.refusal for variant in variants):
        reasons = {variant.refusal: f"{variant.name}: {variant.refusal}" for variant in variants}
        if len(reasons) > 1:
            raise Refusal(*reasons.values())
        raise Refusal(*map(str, reasons))
    warnings += dict.fromkeys([*held, *(warning for variant in variants for warning in variant.warnings)])
    output.warn(*warnings)
    try:
        path = Path(PATH.parse(request.flags["out"])) if "out" in request.flags else default_path(variants)
    except ValueError as wanted:
        raise Refusal(f"--out must be {wanted}.") from None
    comparison = Comparison(path, variants)
    code = 0
    if dry_run:
        rows = comparison.rows()
        verdict = comparison.verdict(rows)
    else:
        with comparison.claimed(), output.aside():
            code = _run_all(comparison, warnings)
            rows = comparison.rows()
            verdict = comparison.verdict(rows)
            state = "unfinished" if code else "completed"
            comparison.save(state, variants=rows, best=verdict.best, best_by=verdict.by)
    best = {"best": verdict.best, "best_by": verdict.by}
    output.result({"out": str(path), "variants": rows, **best, "warnings": warnings})
    _show(rows, verdict)
    if dry_run:
        output.say("Dry run: nothing was written or started.")
    elif code:
        output.say(f"Interrupted. The same command continues in {path}")
    elif any(row["state"] == "completed" for row in rows):
        output.say(f"Plot them with: gptlaunch report {shlex.quote(str(path))}")
    else:
        return 1
    return code


def _read_variant(text: str) -> "Request":
    try:
        return JobCommand("--variant", print, [], add_help_option=False).request_from(shlex.split(text))
    except (ValueError, click.UsageError) as error:
        reason = describe_usage_error(error) if isinstance(error, click.UsageError) else f"{error}."
        example = 'It takes a job\'s flags, as in --variant "--backend fsdp --zero 3".'
        raise Refusal(f"--variant {brief(text)}: {reason} {example}") from None


def _run_all(comparison: "Comparison", warned: list[str]) -> int:
    """Run each variant that is due. Return the exit code of the signal that stopped the comparison, or 0."""
    from launcher.results.variants import refused

    count = len(comparison.variants)
    output.say(f"{'Comparing' if comparison.is_new else 'Continuing'} {counted(count, 'variant')} in {comparison.path}")
    for index, variant in enumerate(comparison.variants):
        if not comparison.is_due(variant):
            continue
        output.say(f"[{index + 1}/{count}] {variant.name}", bold=True)
        try:
            code = _run_one(variant, comparison.folder_of(variant).path, warned)
        except Refusal as refusal:
            comparison.variants[index] = refused(variant, refusal)
            continue
        # A scheduler may end a submitted variant, as at its time limit. That is no request to stop the comparison.
        if code > 128 and not variant.is_submitted:
            return code
    return 0


def _run_one(variant: "Variant", path: Path, warned: Iterable[str]) -> int:
    from launcher.cli.terminal.display import Terminal
    from launcher.preflight.check import check_job
    from launcher.preflight.request import Purpose
    from launcher.results.variants import with_flags
    from launcher.runner.launch import launch

    with check_job(with_flags(variant, out=str(path), resume="auto").request, Purpose.RUN) as checked:
        new_warnings = tuple(warning for warning in checked.warnings if warning not in warned)
        return launch(replace(checked, warnings=new_warnings), Terminal(is_brief=True)).outcome.exit_code


def _show(rows: list[dict[str, Any]], verdict: "Verdict") -> None:
    from launcher.results.formats import figure, gibibytes, teraflops

    header = ("variant", "tokens/s", "TFLOP/s per GPU", "MFU", "peak memory", "loss", "val loss", "loss difference", "")
    table = [
        (
            row["name"],
            figure(row["tokens_per_s"], ",.0f"),
            teraflops(row["tflops"]),
            figure(row["mfu"], ".1%"),
            gibibytes(row["peak_memory_bytes"]),
            figure(row["loss"], ".4f"),
            figure(row["val_loss"], ".4f"),
            figure(row["loss_difference"], ".1e"),
            _remark(row, is_best=row["name"] == verdict.best),
        )
        for row in rows
    ]
    output.table(header, table)
    if done := [row for row in rows if row["state"] == "completed"]:
        output.say("\nSpeeds are medians after the first step. A loss difference is the largest at any step.")
    if verdict.by:
        output.say(f"The best is {verdict.best}, {_REASONS[verdict.by]}.", bold=True)
    elif verdict.obstacle:
        output.say(verdict.obstacle)
    if done and done[0] is not rows[0]:
        output.say(f"The first variant has no losses, so the differences are from {done[0]['name']}.")
    if any(row["steps"] is None for row in done):
        output.say("A script has figures only if it reports them to $GPTLAUNCH_METRICS.")
    if any(row["mfu"] is None and row["tflops"] for row in done):
        output.say("MFU needs this hardware's peak. Give --hardware a file with its peak_tflops.")
    if len({row["global_batch"] for row in done}) > 1:
        output.say("The global batches differ, so the training losses are on different samples.")


def _remark(row: dict[str, Any], *, is_best: bool) -> str:
    if is_best:
        return "; ".join(filter(None, ["best", row["reason"]]))
    if row["state"] == "completed":
        return str(row["reason"] or "")
    reason = (row["reason"] or "").partition("\n")[0]
    return f"{row['state']}: {reason}" if reason else str(row["state"])
