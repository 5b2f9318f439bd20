"""Ranks the layouts that the user left open, and finds the smallest change that makes a job fit."""

import copy
import heapq
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from launcher.backends import BACKEND_NAMES, backend_of
from launcher.divisibility import divisors
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.models.experts import MOST_ON_RANK
from launcher.plan.estimate import ROOMY, Estimate, fullness
from launcher.plan.hardware import Hardware
from launcher.plan.memory import Memory, estimate_memory
from launcher.plan.timing import step_seconds
from launcher.problems import Fix
from launcher.programs import program_of
from launcher.rules.resolve import check_program, derive, resolve
from launcher.rules.support import is_supported, with_usable_grad_dtype
from launcher.units import GIB

_SEARCHED = ("backend", "mp", "pp", "zero", "batch", "recompute")
# A script may not have these, so they are varied only for our own engines.
_SEARCHED_FOR_OUR_ENGINES = ("sequence_parallel", "interleave")
# With fewer of a sequence's tokens than this on each rank, another axis always does better than --cp.
_SHORTEST_CONTEXT = 8192
_INTERLEAVES = (2, 3, 4, 5, 6, 8)
# The usual error of a predicted time on one cluster. Layouts that differ by less are a tie.
TIE = 0.05
_MOST_VARIED = 20
_MOST_NODES = 2048
_SEARCHED_FOR_ANY_SCRIPT = ("zero", "batch", "recompute")
_MOST_NODE_COUNTS = 300


class Candidate(NamedTuple):
    choices: Fix
    estimate: Estimate


class Search:
    def __init__(self, settings: Settings, hardware: Hardware, *, frees_all: bool = False) -> None:
        self.settings, self.hardware = settings, hardware
        self.base = derive(settings).changed(device=settings.defaults.get("device", "cuda"))
        searched: tuple[str, ...] = _SEARCHED
        if not settings["script"]:
            searched += _SEARCHED_FOR_OUR_ENGINES
        elif not program_of(settings).takes_whole_job:
            searched = _SEARCHED_FOR_ANY_SCRIPT
        if program_of(settings).takes_whole_job:
            searched += self._axes_of_this_model()
        self.open = [name for name in searched if frees_all or settings.origin(name) in (None, "saved")]
        if "ckpt_layers" in settings and "recompute" in self.open:
            self.open.remove("recompute")
        base = self.base
        self.global_batch = base.global_batch if "global_batch" in settings else base.batch * base.accum * base.dp
        # As in a single job, two numbers that the user gave outrank a preset's global batch.
        if (
            settings.origin("global_batch") == "preset"
            and settings.origin("batch") == settings.origin("accum") == "flags"
        ):
            self.global_batch = base.batch * base.accum * base.dp

    def _axes_of_this_model(self) -> tuple[str, ...]:
        axes: tuple[str, ...] = ()
        if self.base.seq >= 2 * _SHORTEST_CONTEXT:
            axes += ("cp",)
        if self.base.experts:
            axes += ("ep",)
        if self.base.experts and self.settings["script"]:
            # Megatron has no tensor parallelism for experts without it.
            axes += ("sequence_parallel",)
        return axes

    def _values(self, name: str, every: Any) -> list[Any]:
        return list(every) if name in self.open else [getattr(self.base, name)]

    def _grids(self) -> Iterator[Job]:
        base = self.base.changed(global_batch=self.global_batch)
        if "interleave" in self.open:
            base = base.changed(interleave=1)
        model = base.model_spec
        mp_sizes = [mp for mp in self._values("mp", model.mp_sizes()) if mp in model.mp_sizes()]
        cp_sizes = self._values("cp", (cp for cp in divisors(base.seq) if base.seq // cp >= _SHORTEST_CONTEXT))
        for mp, pp, cp in product(mp_sizes, self._values("pp", divisors(base.world_size)), cp_sizes):
            grid = base.changed(mp=mp, pp=pp, cp=cp)
            if not grid.layout.adds_up or self.global_batch % grid.dp or cp not in model.cp_sizes(mp):
                continue
            if "shard_size" not in self.settings:
                grid = grid.changed(shard_size=grid.layout.data_ranks)
            if "sequence_parallel" in self.open:
                # Sequence parallelism only ever saves memory, so whatever fits at all fits with it.
                grid = grid.changed(sequence_parallel=mp > 1 and grid.seq % (mp * cp) == 0)
            for ep in self._values("ep", _expert_group_sizes(grid)):
                if _is_usable_grid(spread := grid.changed(ep=ep)):
                    yield spread

    def _engines(self, grid: Job) -> Iterator[Job]:
        for backend, zero in product(self._values("backend", BACKEND_NAMES), self._values("zero", (1, 0, 2, 3))):
            job = grid.changed(backend=backend, zero=zero)
            if replacement := backend_of(job).replacement(job):
                job = job.changed(**replacement.changes)
            job = with_usable_grad_dtype(job, self.settings)
            if zero >= self.settings.least_zero and _can_run(job):
                yield job

    def _batches(self, job: Job) -> list[int]:
        each = self.global_batch // job.dp
        return [
            batch
            for batch in self._values("batch", divisors(each))
            if each % batch == 0
            and ("accum" not in self.settings or each // batch == job.accum)
            and backend_of(job).accum_suits_pipeline(job.pp, job.interleave, each // batch)
        ]

    def _recomputes(self) -> tuple[str, ...]:
        return ("none", "selective", "full") if program_of(self.base).takes_whole_job else ("none", "full")

    def _candidates(self, *, leanest: bool = False) -> Iterator[tuple[float, Job, Memory]]:
        """Yield each candidate's fullness, job and memory. Larger micro-batches are not tried once one does not fit."""
        recomputes = self._values("recompute", ("full",) if leanest else self._recomputes())
        for grid in self._grids():
            for engine in self._engines(grid):
                batches = self._batches(engine)
                if leanest:
                    batches = batches[:1]
                for recompute in recomputes:
                    for batch in batches:
                        job = engine.changed(
                            recompute=recompute, batch=batch, accum=self.global_batch // grid.dp // batch
                        )
                        memory = estimate_memory(job, self.hardware)
                        share = fullness(job, self.hardware, memory)
                        yield share, job, memory
                        if share > 1:
                            break

    def _choices(self, job: Job) -> Fix:
        return {name: getattr(job, name) for name in (*self.open, "global_batch")}

    def _estimated(self, job: Job, memory: Memory | None = None) -> Candidate:
        memory = memory or estimate_memory(job, self.hardware)
        return Candidate(self._choices(job), Estimate(job, self.hardware, memory, step_seconds(job, self.hardware)))

    def _variations(self, job: Job) -> Iterator[Job]:
        """Yield the job's variations in sequence parallelism and interleaving, the two settings that `_grids` fixes."""
        splits = [job.sequence_parallel]
        if job.sequence_parallel and "sequence_parallel" in self.open:
            splits.append(False)
        interleaves = [job.interleave]
        if job.pp > 1 and "interleave" in self.open:
            interleaves += _INTERLEAVES
        for by_token, interleave in list(product(splits, interleaves))[1:]:
            varied = with_usable_grad_dtype(
                job.changed(sequence_parallel=by_token, interleave=interleave), self.settings
            )
            fills_pipeline = backend_of(job).accum_suits_pipeline(job.pp, interleave, job.accum)
            if fills_pipeline and _is_usable_grid(varied) and _can_run(varied):
                yield varied

    def _with_variations(self, layouts: list[Candidate], limit: float) -> list[Candidate]:
        """Return the layouts, and the variations of the most promising ones that fit within `limit`.

        Interleaving shortens only the bubble, so those are the fastest with their bubble and the fastest without it.
        """
        promising = heapq.nsmallest(_MOST_VARIED, layouts, key=lambda layout: _seconds_without_bubble(layout.estimate))
        promising += [layout for layout in layouts[:_MOST_VARIED] if layout not in promising]
        varied = [self._estimated(job) for layout in promising for job in self._variations(layout.estimate.job)]
        return layouts + [layout for layout in varied if layout.estimate.fullness <= limit]

    @cached_property
    def ranked(self) -> tuple[list[Candidate], Candidate | None]:
        """Return the layouts that fit, and the one that comes nearest if none does.

        The best layout comes first, and the others follow from the fastest to the slowest.
        """
        candidates = list(self._candidates())
        if not candidates:
            return [], None
        least, leanest, _ = min(candidates, key=lambda candidate: candidate[0])
        if least > 1:
            return [], self._estimated(leanest)
        return self._best_first(candidates), None

    def _best_first(self, candidates: list[tuple[float, Job, Memory]]) -> list[Candidate]:
        """Return the layouts that fit, with the best first. At least one of the candidates must fit."""
        limit = ROOMY if any(share <= ROOMY for share, _, _ in candidates) else 1
        layouts = [self._estimated(job, memory) for share, job, memory in candidates if share <= limit]
        layouts = sorted(self._with_variations(sorted(layouts, key=_rank), limit), key=_rank)
        best = layouts.pop(place_of_best([layout.estimate for layout in layouts]))
        return [best, *layouts]

    def on_fewest_gpus(self) -> Fix | None:
        """Return the best layout on the smallest larger machine that holds one. A lone node is filled up first."""
        tried = 0
        # No layout keeps less than 16-bit weights and 8-bit moments somewhere.
        for size in larger_machines(self.base, self.hardware, 4 * self.base.model_spec.parameters):
            larger = self._resized(size)
            found = list(larger._candidates(leanest=True))
            if any(share <= 1 for share, _, _ in found):
                return {**size, **larger._best_first(list(larger._candidates()))[0].choices}
            if found:
                tried += 1
            if tried > _MOST_NODE_COUNTS:
                break
        return None

    def _resized(self, size: Fix) -> "Search":
        larger = copy.copy(self)
        larger.base = self.base.changed(**size)
        if "mp" not in self.open and "global_batch" not in self.settings:
            # The further ranks can only be data-parallel, and each needs a micro-batch of its own.
            larger.global_batch = self.base.batch * self.base.accum * max(1, larger.base.dp)
        return larger


def larger_machines(job: Job, hardware: Hardware, least_bytes: int) -> Iterator[Fix]:
    """Yield the sizes above the job's, from the smallest. Several nodes have to hold `least_bytes` between them."""
    filled: Fix = {}
    if job.nodes == 1 and job.device == "cuda":
        for gpus in (gpus for gpus in divisors(hardware.gpus_per_node) if gpus > job.gpus):
            filled = {"gpus": gpus}
            yield {**filled, "nodes": 1}
    room_gib = hardware.memory_gib * filled.get("gpus", job.gpus)
    if job.offload != "none":
        room_gib += hardware.host_memory_gib
    first = max(job.nodes + 1, int(least_bytes / (room_gib * GIB)))
    yield from ({**filled, "nodes": nodes} for nodes in range(first, _MOST_NODES + 1))


def _can_run(job: Job) -> bool:
    return is_supported(job) and not any(check_program(job))


def _expert_group_sizes(grid: Job) -> list[int]:
    """Return the sizes of --ep to try: 1, the largest within a node, and those across nodes.

    A smaller group within a node saves hardly any messages.
    """
    sizes = divisors(math.gcd(grid.dp, grid.experts))
    within_node = max(size for size in sizes if size == 1 or size * grid.mp <= grid.gpus)
    return [size for size in sizes if size == 1 or size >= within_node]


def _rank(layout: Candidate) -> tuple[float, int]:
    return float(f"{layout.estimate.step_time_s:.6g}"), layout.estimate.memory.needed


def _seconds_without_bubble(estimate: Estimate) -> float:
    return estimate.step_time_s - estimate.seconds["bubble"]


def place_of_best(fastest_first: Sequence[Estimate]) -> int:
    """Return the index of the layout that is simplest to run among those that tie with the fastest."""
    tied_s = fastest_first[0].step_time_s * (1 + TIE)
    tied = [place for place, estimate in enumerate(fastest_first) if estimate.step_time_s <= tied_s]
    return min(tied, key=lambda place: _complications(fastest_first[place].job))


def _complications(job: Job) -> tuple[bool, ...]:
    """Return a sort key of what makes a layout more trouble to run, the worst first."""
    needs_setup = backend_of(job).uses_side_folder
    return needs_setup, job.pp > 1, job.mp > 1, job.cp > 1, job.interleave > 1


def _is_usable_grid(job: Job) -> bool:
    """Return whether the layout's rules allow the grid, without the cost of working out their fixes."""
    if job.dp % job.ep or job.experts % job.ep or job.seq % job.cp:
        return False
    if job.model_spec.mixture and job.model_spec.mixture.share(job.layout).experts > MOST_ON_RANK:
        return False
    if job.layout.data_ranks % job.shard_size or job.layout.chunks > job.model_spec.layers:
        return False
    if job.interleave > 1 and job.pp == 1:
        return False
    return not job.sequence_parallel or (job.mp > 1 and job.seq % (job.mp * job.cp) == 0)


def nearest_that_fits(settings: Settings, job: Job, hardware: Hardware) -> Fix | None:
    """Return the smallest change that makes the job fit, or None.

    That is one setting if one is enough, else the best layout on these nodes, else the fewest GPUs.
    """
    each = job.batch * job.accum
    fixes: list[Fix] = []
    for batch in reversed(divisors(each)):
        if batch < job.batch:
            smaller: dict[str, Any] = {"batch": batch, "global_batch": job.global_batch}
            if "accum" in settings:
                smaller["accum"] = each // batch
            fixes.append(smaller)
    fixes += [{"zero": stage} for stage in range(job.zero + 1, 4)]
    fixes.append({"recompute": "full"})
    for fix in fixes:
        changed, problems, *_ = resolve(settings.with_fix(fix))
        changed = changed.changed(device=job.device)
        if not problems and fullness(changed, hardware, estimate_memory(changed, hardware)) <= 1:
            return fix
    search = Search(settings, hardware, frees_all=True)
    layouts = search.ranked[0]
    if layouts:
        best: Fix | None = layouts[0].choices
    elif job.device == "cpu":
        return None
    else:
        best = search.on_fewest_gpus()
    if best is None:
        return None
    return {name: value for name, value in best.items() if value != getattr(job, name) or name == "global_batch"}
