"""Implements `gptlaunch init`."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from launcher.cli.options.job_options import JobCommand
from launcher.cli.options.paths import LocalPath
from launcher.cli.terminal import output
from launcher.problems import Failure, Refusal

if TYPE_CHECKING:
    from launcher.preflight.request import Request


@click.command(cls=JobCommand, common={"--out FILE": "The file to write. [job.toml]"})
@output.json_option
def init(request: "Request", as_json: bool) -> None:
    """Write the options that you give as a commented job file, for `gptlaunch run --job FILE`.

    \b
    gptlaunch init --preset llama3.1-8b --gpus 8 --data data/corpus
    gptlaunch init --job runs/first --out again.toml
    """
    from launcher.cli.options.job_file import draft_job_file
    from launcher.store.files import reason, write_whole

    flags = dict(request.flags)
    path = LocalPath(path_type=Path).convert(flags.pop("out", "job.toml"), None, None).expanduser()
    if path.suffix != ".toml":
        raise Refusal(f"Here --out is the job file, such as job.toml, and not {path}. The run's folder goes into it.")
    if os.path.lexists(path):
        raise Refusal(f"{path} exists, and nothing is ever overwritten. Name a new file with --out.")
    command = f"gptlaunch run --job {shlex.quote(str(path))}"
    draft = draft_job_file(request._replace(flags=flags), output.printable(command).replace("\n", " "))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, draft.content, is_private=draft.holds_secret)
    except OSError as error:
        raise Failure(f"Cannot write {path}: {reason(error)}.") from None
    warnings = [*draft.warnings, *_objections_to(path)]
    output.warn(*warnings)
    output.say(f"Wrote {path}. Start it with: {command}")
    output.result({"out": str(path.absolute()), "settings": draft.values, "warnings": warnings})


def _objections_to(path: Path) -> list[str]:
    """Return what a dry run of the file objects to.

    These are only warnings, since a job file may be a part of a job, or be meant for another machine.
    """
    from launcher.preflight.check import check_job
    from launcher.preflight.request import Purpose, Request

    try:
        with check_job(Request({}, job_files=[str(path)]), Purpose.DRY_RUN) as checked:
            if checked.misfit:
                return [f"{checked.misfit} `gptlaunch run --auto` chooses a layout that fits, if there is one."]
            return []
    except Refusal as refusal:
        return [f"A dry run of the file as it stands is refused: {problem}" for problem in refusal.problems]
