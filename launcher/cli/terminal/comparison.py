"""Shows a comparison on the terminal."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from launcher.cli.terminal import output
from launcher.comparison.folder import Comparison
from launcher.comparison.table import Table, table_of
from launcher.job.hosts import name_some
from launcher.results.formats import UNKNOWN, figure, first_sentences, gibibytes, teraflops
from launcher.units import counted

_REASONS = {
    "val_loss": "which has the lowest validation loss",
    "loss": "which has the lowest loss at its last step",
    "tokens_per_s": "which is the fastest, as the variants all train the same thing",
    "step_time_s": "which has the shortest step, as the variants all train the same thing",
}
_HEADER = ("tokens/s", "TFLOP/s per GPU", "MFU", "peak memory", "loss", "val loss", "loss difference")
_MOST_FILES_SHOWN = 3


def show_comparison(comparison: Comparison, as_json: bool) -> None:
    table = table_of(comparison)
    output.result({"out": str(comparison.path), "state": table.state, **table.to_json()})
    if not as_json:
        counts = Counter(row["state"] for row in table.rows)
        listed = ", ".join(f"{count} {state}" for state, count in counts.items())
        output.say(f"state   {table.state}: {listed}\n", bold=True)
        show_table(table)


def show_table(table: Table) -> None:
    rows = table.rows
    columns = dict(zip(_HEADER, zip(*map(_cells, rows), strict=True), strict=True))
    if table.criterion and table.criterion.key not in ("loss", "val_loss", "tokens_per_s", "tflops", "mfu"):
        columns[table.criterion.key] = tuple(figure(row["score"], ".5g") for row in rows)
    columns = {title: cells for title, cells in columns.items() if set(cells) != {UNKNOWN}}
    remarks = [_remark(row, is_best=row["name"] == table.verdict.best) for row in rows]
    lines = zip((row["name"] for row in rows), *columns.values(), remarks, strict=True)
    output.table(("variant", *columns, ""), list(lines))
    if any(row["state"] == "completed" for row in rows):
        _explain(table)


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    return (
        figure(row["tokens_per_s"], ",.0f"),
        teraflops(row["tflops"]),
        figure(row["mfu"], ".1%"),
        gibibytes(row["peak_memory_bytes"]),
        figure(row["loss"], ".4f"),
        figure(row["val_loss"], ".4f"),
        figure(row["loss_difference"], ".1e"),
    )


def _remark(row: dict[str, Any], *, is_best: bool) -> str:
    if is_best:
        return "; ".join(filter(None, ["best", row["reason"]]))
    if row["state"] == "completed":
        return str(row["reason"] or "")
    state, last = str(row["state"]), row["last"]
    if last and state != "refused":
        state += f" at step {last['step']:,}"
        if row["state"] == "running" and last.get("loss") is not None:
            state += f", loss {last['loss']:.4f}"
    reason = first_sentences(row["reason"] or "")
    return f"{state}: {reason}" if reason else state


def _explain(table: Table) -> None:
    rows, verdict = table.rows, table.verdict
    done = [row for row in rows if row["state"] == "completed"]
    output.say("\nSpeeds are medians after the first step. A loss difference is the largest at any step.")
    if verdict.by:
        reason = _REASONS.get(verdict.by)
        if table.criterion:
            reason = f"which has the {'highest' if table.criterion.wants_highest else 'lowest'} {verdict.by}"
        so_far = "" if all(row["state"] in ("completed", "failed", "refused") for row in rows) else " so far"
        output.say(f"The best{so_far} is {verdict.best}, {reason}.", bold=True)
    elif verdict.obstacle:
        output.say(verdict.obstacle)
    if done[0] is not rows[0] and done[0]["loss_difference"] is not None:
        output.say(f"The first variant has no losses, so the differences are from {done[0]['name']}.")
    if any(row["steps"] is None for row in done):
        output.say("A script has figures only if it reports them to $GPTLAUNCH_METRICS.")
    if any(row["mfu"] is None and row["tflops"] for row in done) and table.state not in ("running", "queued"):
        output.say("MFU needs this hardware's peak. Give --hardware a file with its peak_tflops.")
    if len({row["global_batch"] for row in done}) > 1:
        output.say("The global batches differ, so the training losses are on different samples.")


def show_submissions(files: Sequence[tuple[list[str], str]]) -> None:
    for names, text in files[:_MOST_FILES_SHOWN]:
        output.say(f"\n--- To submit for {name_some(names)}", bold=True)
        output.say(text.rstrip())
    if len(files) > _MOST_FILES_SHOWN:
        output.say(f"\n--json shows {counted(len(files) - _MOST_FILES_SHOWN, 'more file')}.")
    if files:
        output.say()
