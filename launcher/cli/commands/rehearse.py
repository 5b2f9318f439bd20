"""Implements `gptlaunch rehearse`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from launcher.cli.options.job_options import JobCommand
from launcher.cli.options.paths import LocalPath
from launcher.cli.terminal import output
from launcher.problems import Failure, Refusal

if TYPE_CHECKING:
    from launcher.preflight.request import Request

_COMMAND = "rehearse"
_CHECK = "the job fits"
_COMMON = {
    "--script FILE": "Your own script. Its arguments follow --.",
    "--script-args hf": "Pass the job to it as the flags of Hugging Face's Trainer.",
    "--gpus N, --nodes N": "GPUs on each node, and nodes. [1]",
    "--hardware NAME": "The card, such as h100-80gb. [this machine's]",
    "--zero N": "The ZeRO stage, from 0 to 3. [1]",
    "--force": "Run a script although this kernel cannot confine it.",
}


@click.command(cls=JobCommand, common=_COMMON)
@click.option("--search", is_flag=True, help="Find the fastest settings that fit, or the fewest GPUs that would do.")
@click.option("--junit", metavar="FILE", type=LocalPath(path_type=Path, dir_okay=False), help="Write JUnit XML.")
@click.option("--script-time", metavar="TIME", help="End a rehearsal that takes longer. [10m]")
@click.option("--script-memory", metavar="SIZE", help="End one that takes more memory here. [half of this machine's]")
@output.json_option
def rehearse(
    request: "Request",
    search: bool,
    junit: Path | None,
    script_time: str | None,
    script_memory: str | None,
    as_json: bool,
) -> int:
    """Run a job at full size without a GPU or weights, and say whether it fits and what would go wrong.

    \b
    gptlaunch rehearse --gpus 8 --hardware h100-80gb --script train.py
    gptlaunch rehearse --search --gpus 8 --script sft.py --script-args hf

    The script really runs, as one rank, for two steps. What it writes is thrown away.
    Exits 0 if the job fits, 1 if it does not fit or fails, and 2 if it cannot be rehearsed.
    """
    from launcher.cli.terminal.display import Terminal
    from launcher.cli.terminal.junit import check_junit_path, write_junit
    from launcher.cli.terminal.rehearsal import answer_as_json, describe_verdict, show_answer
    from launcher.rehearsal.result import EXIT_CODES, FITS
    from launcher.rehearsal.session import answer, limits_from
    from launcher.smoke.verdicts import Verdict

    if junit:
        check_junit_path(junit, _COMMAND)
    began = time.monotonic()
    verdicts, notes = [], []
    try:
        found = answer(request, limits_from(script_time, script_memory), Terminal(), searches=search)
        verdicts.append(Verdict(_CHECK, found.outcome == FITS, describe_verdict(found)))
        notes = [f"Made up: {item}" for item in found.result.made_up]
        notes += [f"Not rehearsed: {item}" for item in found.result.not_rehearsed]
    except (Refusal, Failure) as error:
        verdicts.append(Verdict(_CHECK, False, str(error)))
        raise
    finally:
        if junit and verdicts:
            write_junit(junit, _COMMAND, verdicts, notes, time.monotonic() - began)
    show_answer(found, request)
    output.result(answer_as_json(found))
    return EXIT_CODES[found.outcome]
