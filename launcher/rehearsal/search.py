"""Searches for the fastest settings under which a job fits, or else for the fewest GPUs that would do."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from launcher.divisibility import divisors
from launcher.plan.search import Search, larger_machines
from launcher.problems import Fix
from launcher.programs import program_of
from launcher.rehearsal.forecast import Choice, Forecast, choice_of, forecast
from launcher.rehearsal.result import DOES_NOT_FIT, FITS, Result
from launcher.rules.resolve import resolve

AT_ONCE = 2
# A job that needs no more than this share of the card has room for a rehearsal's error.
ROOMY = 0.95
# Settings have to promise this share of the best time, or less, to be worth a rehearsal.
_WORTH_IT = 0.98
_SETTINGS = ("zero", "offload", "recompute", "batch", "accum")
_ROUNDS = 3
_MOST_ROUNDS = 8

# This rehearses the job with each of these changes.
Rehearse = Callable[[Sequence[Fix]], list[Result]]


class Candidate(NamedTuple):
    settings: Fix
    result: Result

    @property
    def fits(self) -> bool:
        """Return whether it fits both the GPUs and their host."""
        return self.result.outcome == FITS and not self.result.host_shortage

    def to_json(self) -> dict[str, Any]:
        return {"settings": dict(self.settings), **self.result.to_json()}


def search(given: Result, rehearse: Rehearse) -> list[Candidate]:
    """Return the job as it was given and all the others that were rehearsed, with the best first."""
    found = [Candidate({}, given)]
    if not given.job.script:
        found += _of_the_planner(given, rehearse)
    elif given.has_figures and given.record["settings"] and program_of(given.job).resolves_autos:
        found = _TrainerSearch(given, rehearse).run()
    elif given.outcome == DOES_NOT_FIT:
        found += _on_more_gpus(given, rehearse)
    return sorted(found, key=_rank)


def _rank(candidate: Candidate) -> tuple[Any, ...]:
    result = candidate.result
    if candidate.fits:
        return 0, result.job.world_size, result.fullness > ROOMY, result.step_time_s
    return (1, result.fullness) if result.has_figures else (2,)


def _tried(fixes: Sequence[Fix], rehearse: Rehearse) -> list[Candidate]:
    return list(map(Candidate, fixes, rehearse(fixes)))


def _of_the_planner(given: Result, rehearse: Rehearse) -> list[Candidate]:
    """Rehearse the layouts that the planner ranks best for our own trainer, until one fits."""
    planner = Search(given.checked.settings, given.hardware)
    fixes = [layout.choices for layout in planner.ranked[0]] or list(filter(None, [planner.on_fewest_gpus()]))
    found: list[Candidate] = []
    for first in range(0, min(len(fixes), AT_ONCE * _ROUNDS), AT_ONCE):
        found += _tried(fixes[first : first + AT_ONCE], rehearse)
        if any(candidate.fits for candidate in found):
            break
    return found


def _on_more_gpus(given: Result, rehearse: Rehearse) -> list[Candidate]:
    """Give a script that takes none of our settings more and more GPUs, for as long as that helps."""
    found: list[Candidate] = []
    before = given
    for size in _sizes(given):
        if len(found) == _MOST_ROUNDS:
            break
        is_double = size["nodes"] * size.get("gpus", given.job.gpus) >= 2 * before.job.world_size
        if is_double and not resolve(given.checked.settings.with_fix(size)).problems:
            found += _tried([size], rehearse)
            result = found[-1].result
            if result.outcome != DOES_NOT_FIT or result.fullness > _WORTH_IT * before.fullness:
                break
            before = result
    return found


def _sizes(given: Result) -> Iterator[Fix]:
    return larger_machines(given.job, given.hardware, least_bytes=0)


class _TrainerSearch:
    """Searches the settings that `--script-args hf` passes on. Forecasts choose what is rehearsed."""

    def __init__(self, given: Result, rehearse: Rehearse) -> None:
        self._given, self._rehearse, self._base = given, rehearse, choice_of(given)
        self._settings = given.checked.settings
        self._open = [name for name in _SETTINGS if self._is_open(name)]
        self._found = {self._base: Candidate(self._fix(self._base), given)}
        self._has_tried_leanest = False

    def _is_open(self, name: str) -> bool:
        if name in ("zero", "offload") and (self._given.job.accelerate_keys or self._given.job.deepspeed_config):
            return False
        if self._settings.origin(name) not in (None, "saved") or (
            name == "recompute" and "ckpt_layers" in self._settings
        ):
            return False
        # An argument of the script's own may already set it.
        return not resolve(self._settings.with_fix({name: getattr(self._base, name)})).problems

    def _fix(self, choice: Choice) -> Fix:
        fix = {name: getattr(choice, name) for name in self._open}
        if choice.ranks != self._base.ranks:
            fix |= {"nodes": choice.nodes, "gpus": choice.gpus}
        return fix

    def _values(self, name: str, every: Sequence[Any]) -> Sequence[Any]:
        return every if name in self._open else [getattr(self._base, name)]

    def _batches(self, ranks: int) -> list[tuple[int, int]]:
        """Return the batches and accumulations that keep the global batch, or the least if all would exceed it."""
        total = self._base.batch * self._base.accum * self._base.ranks
        sizes = divisors(max(1, total // ranks))
        pairs = list(product(self._values("batch", sizes), self._values("accum", sizes)))
        if math.prod(min(pairs)) * ranks > total:
            return [min(pairs)]
        return [pair for pair in pairs if math.prod(pair) * ranks == total]

    def _choices(self, nodes: int, gpus: int) -> Iterator[Choice]:
        base, is_fsdp = self._base, self._given.job.backend == "fsdp"
        zeros = self._values("zero", (0, 2, 3) if is_fsdp else (1, 2, 3))
        offloads = self._values("offload", ("none", "all") if is_fsdp else ("none", "optimizer", "all"))
        recomputes = self._values("recompute", ("none", "full"))
        for zero, offload, recompute, batch in product(zeros, offloads, recomputes, self._batches(nodes * gpus)):
            choice = Choice(nodes, gpus, zero, offload, recompute, *batch)
            changes_nothing = choice.ranks == 1 and offload == "none" and zero != base.zero
            if changes_nothing or choice in self._found or zero < self._settings.least_zero:
                continue
            if not resolve(self._settings.with_fix(self._fix(choice))).problems:
                yield choice

    def _forecasts(self, nodes: int, gpus: int) -> dict[Choice, Forecast]:
        known = [one.result for one in self._found.values() if one.result.has_figures and one.result.record["steps"]]
        return {choice: forecast(choice, known) for choice in self._choices(nodes, gpus)}

    def _leanest(self) -> list[Choice]:
        """Return the leanest choice on the job's own machine, once, since no forecast may rule that machine out."""
        if self._has_tried_leanest:
            return []
        self._has_tried_leanest = True
        forecasts = self._forecasts(self._base.nodes, self._base.gpus)
        return sorted(forecasts, key=lambda one: (forecasts[one].host_fullness > 1, forecasts[one].fullness))[:1]

    def _promising(self, nodes: int, gpus: int) -> list[Choice]:
        """Return the choices on this machine that may fit and beat the best so far, with the fastest first."""
        fitting = [one.result for choice, one in self._found.items() if one.fits and choice.ranks == nodes * gpus]
        best_s = min((result.step_time_s or 0 for result in fitting if result.fullness <= ROOMY), default=float("inf"))
        forecasts = self._forecasts(nodes, gpus)
        promising = [
            choice
            for choice, expected in forecasts.items()
            if max(expected.fullness, expected.host_fullness) <= 1 and expected.step_time_s < _WORTH_IT * best_s
        ]
        return sorted(promising, key=lambda choice: (forecasts[choice].fullness > ROOMY, forecasts[choice].step_time_s))

    def _next(self) -> list[Choice]:
        fitting = [choice for choice, candidate in self._found.items() if candidate.fits]
        fewest = min((choice.ranks for choice in fitting), default=None)
        for size in ({}, *_sizes(self._given)):
            nodes, gpus = size.get("nodes", self._base.nodes), size.get("gpus", self._base.gpus)
            if fewest and nodes * gpus > fewest:
                break
            # Only powers of two are tried beyond a few nodes, since each size takes a forecast of every choice.
            if (not size or nodes <= 8 or nodes.bit_count() == 1) and (choices := self._promising(nodes, gpus)):
                return _varied(choices)
            if not (size or fitting) and (choices := self._leanest()):
                return choices
        return []

    def run(self) -> list[Candidate]:
        if not (self._given.record["steps"] and self._given.record["model"]):
            return list(self._found.values())
        for number in range(_MOST_ROUNDS):
            if number >= _ROUNDS and any(candidate.fits for candidate in self._found.values()):
                break
            if not (choices := self._next()):
                break
            self._found.update(zip(choices, _tried(list(map(self._fix, choices)), self._rehearse), strict=True))
        return list(self._found.values())


def _varied(choices: list[Choice]) -> list[Choice]:
    """Return the first choice and, since its forecast may be too hopeful, the best one that needs clearly less."""
    first = choices[0]
    safer = [one for one in choices if one.batch < first.batch or (first.recompute, one.recompute) == ("none", "full")]
    return [first, *(safer or choices[1:])][:AT_ONCE]
