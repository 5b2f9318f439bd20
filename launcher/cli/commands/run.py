"""Implements `gptlaunch run`."""

import shlex
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from launcher.cli.options.auto import check_with_auto
from launcher.cli.options.job_options import JobCommand
from launcher.cli.terminal import output
from launcher.problems import Refusal
from launcher.templating import shell_word

if TYPE_CHECKING:
    from launcher.preflight.check import CheckedJob
    from launcher.preflight.request import Request
    from launcher.render.files import Rendering


_COMMON = {
    "--job FILE": "A job file, as `gptlaunch init` writes one.",
    "--preset NAME": "A published model's shape: see `gptlaunch presets`.",
    "--init-from NAME": "Start from a Hugging Face model, or from a run.",
    "--script FILE": "Run your own script. Its arguments follow --.",
    "--data, --val-data PATH": "Token files, or a text or Parquet file. [built in]",
    "--gpus N, --nodes N": "GPUs or CPU processes on each node, and nodes. [1]",
    "--mp N, --pp N": "Tensor-parallel size and pipeline stages. [1]",
    "--backend NAME": "deepspeed, fsdp or colossalai. [deepspeed]",
    "--zero N": "The ZeRO stage, from 0 to 3. [1]",
    "--batch N, --seq N": "Sequences in a micro-batch, and their length.",
    "--steps N, --lr X": "The job's length, and the peak learning rate.",
    "--out PATH": "The run folder. [a new one under runs/]",
    "--resume PATH": "Continue a run.",
}


@click.command(cls=JobCommand, common=_COMMON)
@click.option("--dry-run", is_flag=True, help="Only show the files. With --out, write them too.")
@output.json_option
def run(request: "Request", dry_run: bool, as_json: bool) -> int:
    """Check a job, render its files, launch it and see it through.

    \b
    gptlaunch run --mp 4 --gpus 8
    gptlaunch run --init-from openai-community/gpt2 --data notes.txt
    gptlaunch run --gpus 8 --script train.py -- --epochs 3
    gptlaunch run --job job.toml --nodes 4 --partition gpu --time 4h
    """
    try:
        return _run(request, dry_run, as_json)
    except Refusal as refusal:
        if not dry_run:
            from launcher.cli.terminal.display import Terminal
            from launcher.runner.submit import note_refusal

            note_refusal(refusal, Terminal())
        raise


def _run(request: "Request", dry_run: bool, as_json: bool) -> int:
    from launcher.preflight.request import Purpose

    if not dry_run and (followed := _follow_with_store(request)) is not None:
        return followed
    if "image" in request.flags and request.flags.keys().isdisjoint(("volume", "store")) and not dry_run:
        output.say("Checking the job. Where its image has to be pulled first, that can take minutes.")
    with check_with_auto(request, Purpose.DRY_RUN if dry_run else Purpose.RUN) as checked:
        if dry_run:
            _dry_run(checked, as_json)
            return 0
        from launcher.cli.terminal.display import Terminal
        from launcher.runner.launch import launch

        launched = launch(checked, Terminal())
        output.result(launched.to_json())
        return launched.outcome.exit_code


def _follow_with_store(request: "Request") -> int | None:
    """Run a node other than node 0 of a job with a store, which checks nothing itself. Return None for any other."""
    from launcher.cli.options.placing import stated_here

    stated = stated_here(request)
    if not stated["node_rank"]:
        return None
    from launcher.cli.terminal.display import Terminal
    from launcher.runner.storing import follow_node_0, store_to_follow

    if (store := store_to_follow(stated)) is None:
        return None
    launched = follow_node_0(stated, store, Terminal())
    output.result(launched.to_json())
    return launched.outcome.exit_code


def _dry_run(checked: "CheckedJob", as_json: bool) -> None:
    from launcher.job.secrets import masked_job, options_with_secrets
    from launcher.preflight.speed_hints import speed_hints
    from launcher.render.files import render

    rendered = render(checked.job, checked.site)
    # A dry run of a resume must not change the run, and a run that is started by hand would neither wait for
    # others nor write a store.
    writes = "out" not in checked.derived and not (
        checked.start.in_place or checked.start.earlier.pending or checked.job.on or checked.job.store
    )
    if writes:
        from launcher.runner.stage import command_by_hand, folder_for, staged

        with staged(checked, rendered, launches=False) as as_written:
            checked = as_written
    else:
        checked = replace(checked, warnings=(*checked.warnings, *rendered.warnings))
    output.warn(*checked.warnings)
    hints = list(speed_hints(checked))
    if options_with_secrets(checked.job):
        checked = replace(checked, job=masked_job(checked.job))
        rendered = render(checked.job, checked.site)
    output.result({**_as_json(checked, rendered), "hints": hints})
    if as_json:
        return
    _show(checked, rendered)
    for hint in hints:
        output.say(f"\nhint: {hint}")
    if writes and checked.misfit:
        output.say(
            f"\nWritten to {folder_for(checked).path}, but the job does not fit in memory: see the warning above."
        )
    elif writes:
        output.say(f"\nWritten. Start it with: {shlex.join(command_by_hand(checked))}")
    else:
        output.say("\nDry run: nothing was written or started.")


def _as_json(checked: "CheckedJob", rendered: "Rendering") -> dict[str, Any]:
    document = {"job": checked.job.to_json(), "command": rendered.command, "env": rendered.env, "files": rendered.files}
    if checked.scheduler.hosts:
        document["hosts"] = [host.name for host in checked.scheduler.hosts]
    estimate = checked.estimate.to_json() if checked.estimate else None
    return document | {"estimate": estimate, "warnings": checked.warnings}


def _show(checked: "CheckedJob", rendered: "Rendering") -> None:
    from launcher.cli.terminal.describe import describe_launch

    output.say("\n".join(describe_launch(checked)))
    for title, text in _sections(checked, rendered).items():
        output.say(f"\n--- {title}", bold=True)
        output.say(text.rstrip())


def _sections(checked: "CheckedJob", rendered: "Rendering") -> dict[str, str]:
    from launcher.schedulers.base.remote import RemoteQueue

    if isinstance(checked.scheduler, RemoteQueue):
        files = {name: text for name, text in rendered.files.items() if name not in ("launch.sh", "hostfile")}
        return {
            "Command": "The first Pod renders it and launch.sh, with the image's own paths.",
            **files,
        }
    return {
        "Command": " ".join(map(shell_word, rendered.command)),
        "Environment": "\n".join(f"{name}={shlex.quote(value)}" for name, value in rendered.env.items()),
        **rendered.files,
    }
