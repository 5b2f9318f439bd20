"""Implements `gptlaunch report`."""

from pathlib import Path

import click

from launcher.cli.options.paths import LocalPath, PathOrUrl
from launcher.cli.terminal import output
from launcher.problems import Failure, Refusal
from launcher.units import counted


@click.command()
@click.argument("paths", metavar="RUN...", nargs=-1, required=True, type=PathOrUrl())
@click.option(
    "--out", default="report.html", show_default=True, metavar="FILE", type=LocalPath(path_type=Path), help="The page."
)
@output.json_option
def report(paths: tuple[str, ...], out: Path, as_json: bool) -> None:
    """Write one HTML page with the plots, settings and predictions of runs, finished or not.

    A comparison's folder stands for all its runs. The page needs no other file and no network.
    """
    from launcher.cli.elsewhere import with_records
    from launcher.results.report import is_report, read_runs, report_html
    from launcher.store.files import write_whole

    if out.exists() and not (out.is_file() and is_report(out)):
        raise Refusal(f"--out {out} exists, and only an earlier report is ever overwritten. Name a new file.")
    runs = read_runs([with_records(path, "records") for path in paths])
    warnings = [f"{run.name} has recorded no step." for run in runs if run.measured.steps is None]
    output.warn(*warnings)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, report_html(runs))
    except OSError as error:
        raise Failure(f"Cannot write {out}: {error.strerror}.") from None
    output.say(f"Wrote {counted(len(runs), 'run')} to {out}")
    listed = [{"name": run.name, "state": run.status["state"], **run.measured._asdict()} for run in runs]
    output.result({"out": str(out.absolute()), "runs": listed, "warnings": warnings})
