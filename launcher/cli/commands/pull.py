"""Implements `gptlaunch pull`."""

import os
import shlex
from pathlib import Path

import click

from launcher.cli.options.paths import LocalPath, PathOrUrl
from launcher.cli.terminal import output
from launcher.job.values import is_store_url
from launcher.problems import Refusal
from launcher.store.bucket.note import StoreNote
from launcher.store.run.handle import Handle
from launcher.store.run.status import ACTIVE


@click.command()
@click.argument("run", type=PathOrUrl())
@click.option("--out", required=True, metavar="DIR", type=LocalPath(), help="A new folder, or an earlier pull's.")
@click.option("--checkpoint", is_flag=True, help="Bring the newest checkpoint too.")
@output.json_option
def pull(run: str, out: str, checkpoint: bool, as_json: bool) -> None:
    """Bring the records and the result of a run on another machine, or in a store, to this machine.

    RUN is its handle, a comparison's, or a URL. Given again, the command fetches only what has changed.
    """
    from rich import progress

    from launcher.remote import pulling

    handle, folder = Handle.around(run), Path(os.path.realpath(os.path.expanduser(out)))
    note = None if handle or is_store_url(run) else StoreNote.of(Path(run))
    url = note.url if note else run
    if not (handle or is_store_url(url)):
        raise Refusal(
            f"{run} is not the handle of a run on another machine, nor a store's URL. `gptlaunch list` shows handles."
        )
    if Handle.around(folder):
        raise Refusal(f"--out {out} is a handle, or lies in one. Name a new folder.")
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, console=output.console(), transient=True, disable=not output.draws_bars())
    task = bar.add_task("")

    def show(fetched: int, total: int) -> None:
        # It starts late, or it would draw over ssh's prompt for a password.
        bar.start()
        bar.update(task, completed=fetched, total=total)

    try:
        part = "checkpoint" if checkpoint else "result"
        if handle:
            pulled = pulling.pull(handle, folder, part, lambda text: output.pass_on(text, is_error=True), show)
        else:
            from launcher.remote.pulling_stored import pull_stored

            bar.update(task, total=None)
            if output.draws_bars():
                bar.start()
            pulled = pull_stored(url, folder, part, lambda count: bar.advance(task, count))
    finally:
        if output.draws_bars():
            bar.stop()
    top, warnings = pulled.runs[""], list(pulled.warnings)
    if any(one.get("state") in ACTIVE for one in pulled.runs.values()):
        warnings.append(f"{run} has not ended, so this is a copy of how far it has come.")
    if checkpoint and not any(one.get("checkpoint") for one in pulled.runs.values()):
        warnings.append(f"{run} has no checkpoint.")
    output.warn(*warnings)
    found = {key: top.get(key) and os.path.normpath(folder / top[key]) for key in ("result", "checkpoint")}
    output.say(
        f"Pulled {pulled.fetched_bytes / 1e6:,.1f} MB from {handle.host if handle else url} into {shlex.quote(out)}"
    )
    for key, path in found.items():
        if path and (key == "result" or path != found["result"]):
            output.say(f"Its {key} is in {os.path.relpath(path)}")
    details = {
        "on": handle and handle.host,
        "home": handle.home if handle else url,
        "fetched_bytes": pulled.fetched_bytes,
    }
    output.result({"out": str(folder), "state": top.get("state"), **found, **details, "warnings": warnings})
