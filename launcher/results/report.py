"""Builds one HTML page for one run or several. The page needs no other file, and no network."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

import launcher
from launcher.compat.deepspeed.schema import leaves
from launcher.job.secrets import is_secret, masked
from launcher.job.spec import Job
from launcher.migrations import Format
from launcher.problems import Failure, Refusal
from launcher.programs import program_of
from launcher.results import formats
from launcher.results.curves import Curve, Measurements, measure, read_curves
from launcher.results.plots import COLOURS, MOST_POINTS, draw_plots
from launcher.run_state import current_state, open_run, public_status
from launcher.store.run.comparison_file import read_comparison
from launcher.store.run.folder import RunFolder
from launcher.store.run.profile import PARTS, Profile
from launcher.store.run.status import Status, is_plain_stop
from launcher.store.scripts.notes import total_steps
from launcher.templating import built_in_folder

_SIGNATURE = b'<meta name="generator" content="gptlaunch'
# These differ between any two runs, and say nothing about either.
_INCIDENTAL = ("out", "port")
_TEXTS = ("setup", "deepspeed_keys", "accelerate_keys", "template_texts")


class Run(NamedTuple):
    name: str
    job: Job
    status: Status
    curves: dict[str, Curve]
    measured: Measurements
    # None for a script, and for a run of gptlaunch 0.1.
    estimate: dict[str, Any] | None
    settings: dict[str, Any]
    profile: Profile | None = None

    @property
    def was_stopped(self) -> bool:
        return is_plain_stop(self.status["error"])

    @property
    def total_steps(self) -> int | None:
        return total_steps(self.settings)

    @property
    def steps_not_finite(self) -> int:
        return int(self.curves["not_finite"].sum())

    @property
    def predicted_bytes(self) -> int:
        """Return the predicted memory that the metrics count: torch's tensors on a GPU, the whole process on a CPU."""
        assert self.estimate
        parts = self.estimate["memory_bytes"]
        if self.job.device == "cuda":
            return int(parts["total"] - (parts["allocator"] + parts["runtime"]))
        copy = self.estimate.get("checkpoint_copy_bytes", 0) if self.job.save_every else 0
        return int(parts["total"] + copy / self.job.gpus)


def read_runs(paths: Sequence[str]) -> list[Run]:
    """Read the runs at these paths. A comparison's folder stands for its runs.

    Each run is named by as much of its path as tells it from the others.
    """
    folders = list({os.path.abspath(folder.path): folder for path in paths for folder in _folders_in(path)}.items())
    shared = os.path.commonpath([os.path.dirname(path) for path, _ in folders])
    return [_read_run(os.path.relpath(path, shared), folder) for path, folder in folders]


def _folders_in(path: str) -> list[RunFolder]:
    comparison = read_comparison(Path(path))
    if comparison is None:
        return [open_run(path)]
    folders = [RunFolder(Path(path, name)) for name in comparison.get("folders", ())]
    if not any(folder.holds_run() for folder in folders):
        raise Refusal(f"No variant of the comparison {path} has started yet.")
    return [folder for folder in folders if folder.holds_run()]


def _read_run(name: str, folder: RunFolder) -> Run:
    saved = folder.read_job()
    Format.JOB.require(saved.document.get("format"), folder.job_file)
    job, curves = saved.job, read_curves(folder.metrics, folder.own_speeds_after())
    readable = name.encode(errors="backslashreplace").decode()
    settings, profile = folder.settings_to_show(), Profile.read(folder.profile)
    return Run(readable, job, _status(folder), curves, measure(curves), saved.estimate, settings, profile)


def _status(folder: RunFolder) -> Status:
    try:
        return current_state(folder).status
    except (Refusal, Failure):
        # A submitted run may have been copied to a machine from which its scheduler cannot be asked.
        return public_status(folder)


def _settings(runs: Sequence[Run]) -> Iterator[tuple[str, list[str]]]:
    versions = [run.status.get("versions", {}) for run in runs]
    shown = [_shown_settings(run) for run in runs]
    for name in dict.fromkeys(name for own in shown for name in own):
        yield name, [_spelt(own.get(name)) for own in shown]
    for package in dict.fromkeys(package for own in versions for package in own):
        used = [own.get(package) for own in versions]
        # That only some runs use a package is no difference of versions.
        only = set(used) - {None}
        if len(only) <= 1:
            used = [*only] * len(runs)
        yield f"{package} version", [*map(_spelt, used)]


def _shown_settings(run: Run) -> dict[str, Any]:
    """Return the run's settings without shell commands or anything like a secret, since the page is for sharing."""
    own = {name: value for name, value in run.settings.items() if name not in (*_INCIDENTAL, *_TEXTS)}
    prefix = "offered " if run.job.left_to_script and not program_of(run.job).resolves_autos else ""
    for path, value in (*leaves(run.job.deepspeed_keys), *leaves(run.job.accelerate_keys)):
        if not is_secret(path, str(value)):
            own[prefix + path] = value
    return dict(masked(own))


def _spelt(value: Any) -> str:
    if value in (None, (), {}):
        return formats.UNKNOWN
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def report_html(runs: Sequence[Run]) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(built_in_folder()),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
    )
    templates.filters.update(
        figure=formats.figure, gibibytes=formats.gibibytes, teraflops=formats.teraflops, deviation=_deviation
    )
    settings = dict(_settings(runs))
    longest = max(len(run.curves["step"]) for run in runs)
    page = templates.get_template("report.html.j2").render(
        version=launcher.__version__,
        runs=runs,
        colours=COLOURS,
        profile_parts=PARTS,
        plots=draw_plots({run.name: run.curves for run in runs}) if longest else None,
        is_thinned=longest > MOST_POINTS,
        differing={name: values for name, values in settings.items() if len(set(values)) > 1},
        shared={name: values[0] for name, values in settings.items() if len(set(values)) == 1},
    )
    return page.encode(errors="backslashreplace")


def _deviation(predicted: float, measured: float | None) -> str:
    return formats.figure(predicted / measured - 1 if measured else None, "+.0%")


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _SIGNATURE in file.read(1024)
