"""Ranks the layouts that the user left open, and finds the smallest change that makes a job fit."""

from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from launcher.backends import BACKEND_NAMES, backend_of
from launcher.divisibility import divisors
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.plan.estimate import Estimate, fullness
from launcher.plan.hardware import Hardware
from launcher.plan.memory import estimate_memory
from launcher.plan.timing import step_seconds
from launcher.problems import Fix
from launcher.rules.resolve import derive, resolve
from launcher.rules.support import is_supported, with_usable_grad_dtype
from launcher.units import GIB

_SEARCHED = ("backend", "mp", "pp", "zero", "batch", "recompute")
_MOST_NODES = 2048
_MOST_NODE_COUNTS = 300


class Candidate(NamedTuple):
    choices: Fix
    estimate: Estimate


class Search:
    def __init__(self, settings: Settings, hardware: Hardware, *, frees_all: bool = False) -> None:
        self.settings, self.hardware = settings, hardware
        self.base = derive(settings).changed(device=settings.defaults.get("device", "cuda"))
        self.open = [name for name in _SEARCHED if frees_all or settings.origin(name) in (None, "saved")]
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

    def _values(self, name: str, every: Any) -> list[Any]:
        return list(every) if name in self.open else [getattr(self.base, name)]

    def _grids(self, nodes: int) -> Iterator[Job]:
        base = self.base.changed(nodes=nodes, global_batch=self.global_batch)
        mp_sizes = [mp for mp in self._values("mp", base.model.mp_sizes()) if mp in base.model.mp_sizes()]
        for mp, pp in product(mp_sizes, self._values("pp", divisors(base.world_size))):
            grid = base.changed(mp=mp, pp=pp)
            if not grid.layout.adds_up or self.global_batch % grid.dp:
                continue
            if "shard_size" not in self.settings:
                grid = grid.changed(shard_size=grid.dp)
            if _is_usable_grid(grid):
                yield grid

    def _engines(self, grid: Job) -> Iterator[Job]:
        for backend, zero in product(self._values("backend", BACKEND_NAMES), self._values("zero", (1, 0, 2, 3))):
            job = grid.changed(backend=backend, zero=zero)
            if replacement := backend_of(job).replacement(job):
                job = job.changed(**replacement.changes)
            job = with_usable_grad_dtype(job, self.settings)
            if zero >= self.settings.least_zero and is_supported(job):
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

    def _candidates(self, nodes: int, *, leanest: bool = False) -> Iterator[tuple[float, Job]]:
        """Each with its fullness. Larger micro-batches are not tried once one does not fit."""
        recomputes = self._values("recompute", ("full",) if leanest else ("none", "selective", "full"))
        for grid in self._grids(nodes):
            for engine in self._engines(grid):
                batches = self._batches(engine)
                if leanest:
                    batches = batches[:1]
                for recompute in recomputes:
                    for batch in batches:
                        job = engine.changed(
                            recompute=recompute, batch=batch, accum=self.global_batch // grid.dp // batch
                        )
                        share = fullness(job, self.hardware, estimate_memory(job, self.hardware))
                        yield share, job
                        if share > 1:
                            break

    def _choices(self, job: Job) -> Fix:
        return {name: getattr(job, name) for name in (*self.open, "global_batch")}

    def _estimated(self, job: Job) -> Candidate:
        hardware = self.hardware
        return Candidate(
            self._choices(job), Estimate(job, hardware, estimate_memory(job, hardware), step_seconds(job, hardware))
        )

    @cached_property
    def ranked(self) -> tuple[list[Candidate], Candidate | None]:
        """The layouts that fit, fastest first; and the one that comes nearest if none does."""
        candidates = list(self._candidates(self.base.nodes))
        layouts = [self._estimated(job) for share, job in candidates if share <= 1]
        layouts.sort(key=lambda layout: (float(f"{layout.estimate.step_time_s:.6g}"), layout.estimate.memory.needed))
        nearest = min(candidates, key=lambda candidate: candidate[0])[1] if candidates and not layouts else None
        return layouts, self._estimated(nearest) if nearest else None

    def on_fewest_nodes(self) -> Fix | None:
        # No layout keeps less than 16-bit weights and 8-bit moments somewhere.
        room_gib = self.hardware.memory_gib * self.base.gpus
        if self.base.offload != "none":
            room_gib += self.hardware.host_memory_gib
        first = max(self.base.nodes + 1, int(4 * self.base.model.parameters / (room_gib * GIB)))
        tried = 0
        for nodes in range(first, _MOST_NODES + 1):
            found = list(self._candidates(nodes, leanest=True))
            if fitting := [self._estimated(job) for share, job in found if share <= 1]:
                return {"nodes": nodes, **min(fitting, key=lambda layout: layout.estimate.step_time_s).choices}
            if found:
                tried += 1
            if tried > _MOST_NODE_COUNTS:
                break
        return None


def _is_usable_grid(job: Job) -> bool:
    """What the layout's rules say, without the cost of working out their fixes."""
    if job.dp % job.shard_size or job.layout.chunks > job.model.layers:
        return False
    if job.interleave > 1 and job.pp == 1:
        return False
    return not job.sequence_parallel or (job.mp > 1 and job.seq % job.mp == 0)


def nearest_that_fits(settings: Settings, job: Job, hardware: Hardware) -> Fix | None:
    """One setting if one is enough, else the best layout on these nodes, else the fewest nodes."""
    each = job.batch * job.accum
    fixes: list[Fix] = [
        {"batch": batch, "global_batch": job.global_batch} | ({"accum": each // batch} if "accum" in settings else {})
        for batch in reversed(divisors(each))
        if batch < job.batch
    ]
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
        best = search.on_fewest_nodes()
    if best is None:
        return None
    return {name: value for name, value in best.items() if value != getattr(job, name) or name == "global_batch"}
