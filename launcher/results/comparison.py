"""Manages a comparison's folder: a run for each variant, and `comparison.json`, by which it is continued."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launcher.job.options import OPTIONS
from launcher.job.secrets import masked
from launcher.job.spec import Job
from launcher.migrations import Format
from launcher.problems import Failure, Refusal, flag
from launcher.programs import program_of
from launcher.results.curves import Measurements, largest_loss_difference, measure, read_curves
from launcher.results.ranking import Verdict, choose_best
from launcher.results.variants import Variant
from launcher.run_state import current_state
from launcher.runner.single_process import run_single_process
from launcher.store.files import write_json
from launcher.store.run.comparison_file import COMPARISON_FILE, read_comparison
from launcher.store.run.folder import RunFolder, new_run_path
from launcher.store.run.status import ACTIVE
from launcher.store.scripts.demands import contradicted, describe_differences

_BULKY = ("left_to_script", "stated_in_config", "template_texts")


def _fingerprints(variants: Sequence[Variant]) -> dict[str, str]:
    return {variant.folder_name: found for variant in variants if (found := variant.fingerprint)}


def _changes(before: Job, now: Job) -> str:
    names = [name for name in OPTIONS if name not in ("out", "port", "resume", "wait", *_BULKY)]
    was, now_is = masked(asdict(before)), masked(asdict(now))
    changed = [name for name in names if getattr(before, name) != getattr(now, name)][:3]
    listed = ", ".join(f"{flag(name)} was {was[name]} and is {now_is[name]}" for name in changed)
    return f": {listed}" if listed else ""


def default_path(variants: Sequence[Variant]) -> Path:
    """Return the folder of an unfinished comparison of the same jobs, or else a new one."""
    fresh = new_run_path()
    for path in sorted(fresh.parent.glob("compare-*"), reverse=True):
        with contextlib.suppress(Refusal):
            saved = read_comparison(path) or {}
            if saved.get("state") == "unfinished" and saved.get("jobs") == _fingerprints(variants):
                return path
    return fresh.with_name(f"compare-{fresh.name}")


class Comparison:
    def __init__(self, path: Path, variants: Sequence[Variant]) -> None:
        self.path, self.variants = path, list(variants)
        saved = read_comparison(path)
        if saved is None and path.exists() and not (path.is_dir() and RunFolder(path).is_unused()):
            raise Refusal(f"--out {path} holds something other than a comparison. Name a new folder.")
        self.is_new = saved is None
        # Continuing a comparison skips its failed variants. Running a finished one again retries them.
        self._retries = saved is None or saved.get("state") == "completed"
        self._jobs: dict[str, str] = (saved or {}).get("jobs", {})
        self._folders = [*dict.fromkeys([*(saved or {}).get("folders", ()), *(v.folder_name for v in variants)])]
        for variant in self.variants:
            folder = self.folder_of(variant)
            if not (variant.job and folder.holds_run()):
                continue
            begun = folder.read_job()
            if self._jobs.get(variant.folder_name) not in (variant.fingerprint, variant.as_begun(begun).fingerprint):
                changes = _changes(begun.job, variant.job)
                raise Refusal(f"In {path}, {variant.name} ran with other settings{changes}. Give another --out.")
        self._jobs |= _fingerprints(variants)

    def folder_of(self, variant: Variant) -> RunFolder:
        return RunFolder(self.path / variant.folder_name)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with RunFolder(self.path).lock():
            # A submitted job outlives the command that waited for it.
            for variant in self.variants:
                if (state := self._outcome(variant)[0]) in ACTIVE:
                    stop = f"gptlaunch stop {shlex.quote(str(self.folder_of(variant).path))}"
                    raise Refusal(f"{variant.name} is still {state}. Wait for it, or end it with `{stop}`.")
            self.save("unfinished")
            yield

    def save(self, state: str, **results: Any) -> None:
        document = {"format": Format.COMPARISON.version, "state": state, "folders": self._folders, "jobs": self._jobs}
        write_json(self.path / COMPARISON_FILE, document | results)

    def is_due(self, variant: Variant) -> bool:
        state = self._outcome(variant)[0]
        return state not in ("refused", "completed") and (state != "failed" or self._retries)

    def _outcome(self, variant: Variant) -> tuple[str, str | None]:
        status = current_state(self.folder_of(variant)).status
        if variant.refusal and status["state"] != "completed":
            return "refused", variant.refusal
        return status["state"], status["error"]

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each variant. Only completed ones have figures. Losses compare with the first of those."""
        rows, first, peaks = [], None, _Peaks()
        for variant in self.variants:
            folder, (state, reason) = self.folder_of(variant), self._outcome(variant)
            row: dict[str, Any] = {"name": variant.name, "settings": variant.settings, "state": state, "reason": reason}
            row |= {"out": str(folder.path) if folder.holds_run() else None, **Measurements()._asdict()}
            row |= dict.fromkeys(("global_batch", "peak_tflops", "mfu", "loss_difference"))
            if state == "completed":
                curves = read_curves(folder.metrics, folder.own_speeds_after())
                if not first:
                    first = curves
                measured, peak = measure(curves), peaks.per_rank(folder)
                row |= measured._asdict() | {"global_batch": folder.settings_to_show().get("global_batch")}
                row["peak_tflops"] = peak
                job = folder.read_job().job
                demands = program_of(job).demands(job)
                # Up to 0.3, a run went on even if its script contradicted the job's settings.
                if actual := contradicted(demands, folder.settings_in_effect()):
                    row["reason"] = f"the script's own settings were in effect: {describe_differences(demands, actual)}"
                row["mfu"] = measured.tflops / peak if measured.tflops and peak else None
                row["loss_difference"] = largest_loss_difference(curves, first)
            rows.append(row)
        return rows

    def verdict(self, rows: Sequence[dict[str, Any]]) -> Verdict:
        done = [row for row in rows if row["state"] == "completed"]
        return choose_best(rows, {row["name"]: RunFolder(row["out"]).read_job().job for row in done})


class _Peaks:
    """Finds a rank's peak TFLOP/s. A card has its maker's figure. A CPU has none, so it is timed once per precision."""

    def __init__(self) -> None:
        self._of_machine: dict[str, float] = {}

    def per_rank(self, folder: RunFolder) -> float | None:
        saved = folder.read_job()
        job = saved.job
        known: float | None = saved.estimate["peak_tflops"] if saved.estimate else None
        ran_on_this_cpu = job.device == "cpu" and job.launcher == "local" and not job.image
        if known or job.script or not ran_on_this_cpu:
            return known
        if job.precision not in self._of_machine:
            try:
                self._of_machine[job.precision] = run_single_process(folder, job.python, "peak")["tflops"]
            except Failure:
                # The rest of the table is worth more than its MFU.
                return None
        return self._of_machine[job.precision] / job.gpus
