"""Ranks the layouts that the user left open, and finds the smallest change that makes a job fit."""

from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from launcher.job.batch import divisors
from launcher.job.problems import Fix
from launcher.job.resolve import derive, resolve, suit_backend
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.job.support import BACKENDS, accum_suits_pipeline, limits_hit
from launcher.plan.estimate import Estimate, fullness
from launcher.plan.hardware import GIB, Hardware
from launcher.plan.memory import estimate_memory
from launcher.plan.timing import step_seconds

_SEARCHED = ("backend", "mp", "pp", "zero", "batch", "recompute")
_MOST_NODES = 2048
_MOST_NODE_COUNTS = 300


class Layout(NamedTuple):
    choices: Fix
    estimate: Estimate


class Search:
    def __init__(self, settings: Settings, hardware: Hardware, *, frees_all: bool = False) -> None:
        # A copy, since the caller goes on to add the winner to its own.
        self.settings, self.hardware = settings.with_fix({}), hardware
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
        base, settings, world = self.base, self.settings, nodes * self.base.gpus
        for mp, pp in product(self._values("mp", divisors(base.heads)), self._values("pp", divisors(world))):
            dp = world // (mp * pp)
            shard_size = base.shard_size if "shard_size" in settings else dp
            if world % (mp * pp) or self.global_batch % dp or dp % shard_size or base.heads % mp:
                continue
            if pp * base.interleave > base.layers or (pp == 1 and base.interleave > 1):
                continue
            if not base.sequence_parallel or (mp > 1 and base.seq % mp == 0):
                yield base.changed(nodes=nodes, mp=mp, pp=pp, shard_size=shard_size, global_batch=self.global_batch)

    def _engines(self, grid: Job) -> Iterator[Job]:
        for backend, zero in product(self._values("backend", BACKENDS), self._values("zero", (1, 0, 2, 3))):
            offload = "all" if (backend, grid.offload) == ("fsdp", "optimizer") else grid.offload
            job = suit_backend(
                grid.changed(backend=backend, zero=zero, offload=offload), self.settings, keeps_zero=True
            )
            if zero >= self.settings.least_zero and not limits_hit(job):
                yield job

    def _batches(self, job: Job) -> list[int]:
        each = self.global_batch // job.dp
        return [
            batch
            for batch in self._values("batch", divisors(each))
            if each % batch == 0
            and ("accum" not in self.settings or each // batch == job.accum)
            and accum_suits_pipeline(job.backend, job.pp, job.interleave, each // batch)
        ]

    def _candidates(self, nodes: int, *, leanest: bool = False) -> Iterator[tuple[float, Job]]:
        """Each with its fullness. Larger micro-batches are not tried once one does not fit."""
        recomputes = self._values("recompute", ("full",) if leanest else ("none", "selective", "full"))
        for grid in self._grids(nodes):
            for engine in self._engines(grid):
                for recompute, batches in product(recomputes, [self._batches(engine)]):
                    for batch in batches[: 1 if leanest else None]:
                        job = engine.changed(
                            recompute=recompute, batch=batch, accum=self.global_batch // grid.dp // batch
                        )
                        yield (share := fullness(job, self.hardware, estimate_memory(job, self.hardware))), job
                        if share > 1:
                            break

    def _choices(self, job: Job) -> Fix:
        return {name: getattr(job, name) for name in (*self.open, "global_batch")}

    def _layout(self, job: Job) -> Layout:
        hardware = self.hardware
        return Layout(
            self._choices(job), Estimate(job, hardware, estimate_memory(job, hardware), step_seconds(job, hardware))
        )

    @cached_property
    def ranked(self) -> tuple[list[Layout], Layout | None]:
        """The layouts that fit, fastest first; and the one that comes nearest if none does."""
        candidates = list(self._candidates(self.base.nodes))
        layouts = [self._layout(job) for share, job in candidates if share <= 1]
        layouts.sort(key=lambda layout: (float(f"{layout.estimate.step_time_s:.6g}"), layout.estimate.memory.needed))
        nearest = min(candidates, key=lambda candidate: candidate[0])[1] if candidates and not layouts else None
        return layouts, self._layout(nearest) if nearest else None

    def on_fewest_nodes(self) -> Fix | None:
        # No layout keeps less than 16-bit weights and 8-bit moments somewhere.
        room = (
            self.hardware.memory_gib * self.base.gpus + self.hardware.host_memory_gib * (self.base.offload != "none")
        ) * GIB
        first, tried = max(self.base.nodes + 1, int(4 * self.base.parameters / room)), 0
        for nodes in range(first, _MOST_NODES + 1):
            found = list(self._candidates(nodes, leanest=True))
            if fitting := [self._layout(job) for share, job in found if share <= 1]:
                return {"nodes": nodes, **min(fitting, key=lambda layout: layout.estimate.step_time_s).choices}
            tried += bool(found)
            if tried > _MOST_NODE_COUNTS:
                break
        return None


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
    best = layouts[0].choices if layouts else None if job.device == "cpu" else search.on_fewest_nodes()
    return best and {
        name: value for name, value in best.items() if value != getattr(job, name) or name == "global_batch"
    }
