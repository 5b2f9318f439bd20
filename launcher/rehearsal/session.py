"""Answers a request with a rehearsal or a search, for `rehearse`, `plan --script` and `run --auto`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import NamedTuple

from launcher.hosts.machine import look_at_machine
from launcher.job.cluster_values import ALL_MEMORY, MEMORY, mebibytes
from launcher.job.values import SECONDS
from launcher.preflight.check import CheckedJob, check_job
from launcher.preflight.request import Purpose, Request
from launcher.problems import Fix, Problem, Refusal, as_flags
from launcher.rehearsal.result import DOES_NOT_FIT, FITS, Result
from launcher.rehearsal.run import Limits, rehearse, scratch_folder
from launcher.rehearsal.search import AT_ONCE, Candidate, search
from launcher.runner.display import Display
from launcher.supervisor.confinement import require_confinement


class Answer(NamedTuple):
    # With a search, this is the best candidate's.
    result: Result
    # This is None without a search.
    candidates: list[Candidate] | None
    # This is the job as it was asked for.
    checked: CheckedJob
    warnings: list[str]

    @property
    def on_own_gpus(self) -> Candidate:
        """Return the best candidate on the GPUs that were asked for."""
        candidates = self.candidates or [Candidate({}, self.result)]
        return next(one for one in candidates if one.result.job.world_size == self.checked.job.world_size)

    @property
    def batch_change(self) -> str | None:
        if not (self.needs_more_gpus and self.checked.job.script):
            return None
        before, after = self.on_own_gpus.result.global_batch, self.result.global_batch
        if before is None:
            return "With more GPUs, the global batch grows, unless the script divides it among them."
        return None if before == after else f"More GPUs raise the global batch from {before:,} to {after:,}."

    @property
    def needs_more_gpus(self) -> bool:
        return self.result.job.world_size > self.checked.job.world_size

    @property
    def outcome(self) -> str:
        """Return the outcome on the GPUs that were asked for."""
        return DOES_NOT_FIT if self.needs_more_gpus else self.result.outcome


def limits_from(time_text: str | None = None, memory_text: str | None = None) -> Limits:
    seconds = SECONDS.parse_flag("--script-time", time_text or "10m")
    memory = look_at_machine().memory_bytes
    if memory_text is None:
        memory //= 2
    elif (size := MEMORY.parse_flag("--script-memory", memory_text)) != ALL_MEMORY:
        memory = mebibytes(size) * 2**20
    return Limits(seconds, memory)


def answer(request: Request, limits: Limits, display: Display, *, searches: bool) -> Answer:
    checked = _checked(request)
    if checked.job.device == "cpu":
        raise Refusal("A rehearsal is of a job on GPUs. Name the card with --hardware, or try CPUs with `smoke`.")
    warnings = list(checked.warnings)
    if not checked.target.is_known:
        warnings.append(
            f"This machine has no GPU, so the rehearsal is for the {checked.target.hardware.name}. See --hardware."
        )
    with scratch_folder() as scratch:
        if checked.job.script:
            warnings += require_confinement(scratch, is_forced=checked.job.force)
        display.warn(*warnings)
        given = _rehearse_all([checked], limits, scratch)[0]
        if not (searches or checked.job.auto):
            return Answer(given, None, checked, warnings)

        def rehearse_with(fixes: Sequence[Fix]) -> list[Result]:
            for fix in fixes:
                display.say(f"Rehearsing with {as_flags(fix)}")
            return _rehearse_all([_checked(with_choice(request, fix)) for fix in fixes], limits, scratch)

        candidates = search(given, rehearse_with)
    return Answer(candidates[0].result, candidates, checked, warnings)


def _checked(request: Request) -> CheckedJob:
    with check_job(request, Purpose.REHEARSAL) as checked:
        return checked


def _rehearse_all(jobs: Sequence[CheckedJob], limits: Limits, scratch: Path) -> list[Result]:
    is_cancelled = Event()
    with ThreadPoolExecutor(AT_ONCE) as threads:
        try:
            return list(threads.map(lambda checked: rehearse(checked, limits, scratch, is_cancelled), jobs))
        finally:
            # Only this thread sees Ctrl-C.
            is_cancelled.set()


def with_choice(request: Request, fix: Fix) -> Request:
    return request._replace(flags={**request.flags, **fix, "auto": False})


def with_best_settings(request: Request, display: Display) -> Request:
    """Return the request with what `--auto` chooses for a script that brings its own model."""
    display.say("Rehearsing the script, to choose its settings.")
    found = answer(request, limits_from(), display, searches=True)
    best, result = found.on_own_gpus, found.on_own_gpus.result
    if not result.has_figures:
        raise Refusal(f"--auto cannot choose, since the rehearsal's outcome is '{result.outcome}': {result.error}")
    if not (best.fits or found.checked.job.force):
        raise Refusal(_nothing_fits(found))
    display.say(f"--auto chose {as_flags(best.settings) or 'the settings as they are'}.")
    return with_choice(request, best.settings)


def _nothing_fits(found: Answer) -> Problem:
    assert found.candidates
    if found.candidates[0].fits:
        text = f"--auto finds no settings under which the script fits these GPUs. {found.batch_change or ''}"
        return Problem(text.strip(), (found.candidates[0].settings,))
    result = found.on_own_gpus.result
    lack = result.host_shortage if result.outcome == FITS else f"The leanest need {result.need}."
    return Problem(f"--auto finds no settings that fit. {lack} --force launches the leanest anyway.")
