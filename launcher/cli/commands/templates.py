"""Implements `gptlaunch templates`."""

import os
import shlex
from pathlib import Path

import click

from launcher.cli.options.paths import LocalPath
from launcher.cli.terminal import output
from launcher.problems import Refusal
from launcher.templating import built_in_folder, built_in_names


@click.command()
@click.option("--out", metavar="FOLDER", type=LocalPath(path_type=Path, file_okay=False), help="Copy them there.")
@output.json_option
def templates(out: Path | None, as_json: bool) -> None:
    """List the built-in templates, or copy them to start your own from. `run --templates FOLDER` then uses them."""
    names = built_in_names()
    if out is None:
        output.result({"templates": names, "out": None})
        if not as_json:
            output.say("\n".join(names))
        return
    if taken := [name for name in names if os.path.lexists(out / name)]:
        raise Refusal(f"{out} already holds {', '.join(taken)}, and nothing is ever overwritten. Name a new folder.")
    out.mkdir(parents=True, exist_ok=True)
    for name in names:
        (out / name).write_bytes((built_in_folder() / name).read_bytes())
    output.result({"templates": names, "out": str(out.absolute())})
    output.say(f"Wrote {', '.join(names)} to {out}.")
    output.say(f"Delete those that you do not change, and add to a job: --templates {shlex.quote(str(out))}")
