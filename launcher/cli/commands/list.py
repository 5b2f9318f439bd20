"""Implements `gptlaunch list`."""

import os
from pathlib import Path
from typing import Any

import click

from launcher.cli.options.paths import LocalPath
from launcher.cli.terminal import output
from launcher.cli.terminal.times import local_time
from launcher.comparison.folder import Comparison
from launcher.data.names import in_counting_order
from launcher.problems import Refusal
from launcher.results.formats import figure, rounded
from launcher.results.listing import find_runs, list_runs
from launcher.units import counted

_HEADER = ("run", "state", "step", "loss", "val loss", "GPU-hours", "goodput", "updated", "")
_REMARK_WIDTH = 60


@click.command("list")
@click.argument("folder", default=".", type=LocalPath(path_type=Path))
@output.json_option
def list_command(folder: Path, as_json: bool) -> None:
    """List the runs and comparisons below FOLDER, or below this folder."""
    found = find_runs(folder)
    if not (folder.is_dir() or found.runs):
        raise Refusal(f"{folder.absolute()} is not a folder. Runs are under runs/ by default.")
    rows, unanswered = list_runs(found.runs)
    warnings = [*found.warnings, *unanswered]
    comparisons = {}
    for path in found.comparisons:
        try:
            comparisons[os.path.abspath(path)] = _summary_of(Comparison(Path(os.path.abspath(path))), rows)
        except Refusal as refusal:
            # With no runs beside it, the file is another tool's that has the same name.
            if any(run.path.parent == path for run in found.runs):
                warnings.append(str(refusal))
    if found.handles:
        from launcher.cli.elsewhere import list_through

        elsewhere = list_through(found.handles)
        rows = sorted([*rows, *elsewhere["runs"]], key=lambda row: in_counting_order(row["out"]))
        comparisons |= {one.pop("out"): one for one in elsewhere["comparisons"]}
        warnings += elsewhere["warnings"]
    for row in rows:
        parent = os.path.dirname(row["out"])
        row["comparison"] = parent if parent in comparisons else None
    output.warn(*warnings)
    listed = [{"out": out, **comparison} for out, comparison in comparisons.items()]
    output.result({"runs": rows, "comparisons": listed, "warnings": warnings})
    if as_json:
        return
    if rows or comparisons:
        output.table(_HEADER, _table(rows, comparisons))
    else:
        output.say(f"There is no run below {folder.absolute()}. Start one with `gptlaunch run`.")


def _summary_of(comparison: Comparison, rows: list[dict[str, Any]]) -> dict[str, Any]:
    states = [row["state"] for row in rows if os.path.dirname(row["out"]) == str(comparison.path)]
    state, best = comparison.state(states), comparison.document.get("best")
    # Nobody was there when a submitted comparison ended.
    if comparison.document.get("state") == "submitted":
        from launcher.comparison.table import table_of

        best = table_of(comparison).verdict.best if state == "completed" else None
    return {"state": state, "best": best}


def _table(rows: list[dict[str, Any]], comparisons: dict[str, dict[str, Any]]) -> list[tuple[str, ...]]:
    variants: dict[str, list[dict[str, Any]]] = {out: [] for out in comparisons}
    lines = []
    for row in rows:
        if row["comparison"]:
            variants[row["comparison"]].append(row)
        else:
            lines.append(_line(_near(row["out"]), row))
    for out, comparison in comparisons.items():
        remark = f"a comparison of {counted(len(variants[out]), 'run')}"
        if comparison["best"]:
            remark += f"; the best is {comparison['best']}"
        lines.append((_near(out), str(comparison["state"]), "", "", "", "", "", "", remark))
        lines += [_line(f"  {os.path.basename(row['out'])}", row) for row in variants[out]]
    return lines


def _near(path: str) -> str:
    """Return the path relative to the working folder if it lies inside it, or else unchanged."""
    return os.path.relpath(path) if Path(path).is_relative_to(os.getcwd()) else path


def _line(name: str, row: dict[str, Any]) -> tuple[str, ...]:
    step = figure(row["step"], ",")
    if row["step"] is not None and row["steps"]:
        step += f"/{row['steps']:,}"
    remark = (row["error"] or "").partition("\n")[0]
    if len(remark) > _REMARK_WIDTH:
        remark = f"{remark[: _REMARK_WIDTH - 3]}..."
    if row["seconds_left"] is not None:
        remark = f"about {rounded(row['seconds_left'])} left"
    if "on" in row:
        remark = f"on {row['on']}; {remark}".removesuffix("; ")
    updated = local_time(row["updated_at"]) if row["updated_at"] else "-"
    losses = [figure(row[key], ".4f") for key in ("loss", "val_loss")]
    if row["diverged"]:
        losses[0] = "nan"
    cost = figure(row["gpu_hours"] or None, ",.2f"), figure(row["goodput"], ".0%")
    return (name.replace("\n", "\\n"), row["state"], step, *losses, *cost, updated, remark)
