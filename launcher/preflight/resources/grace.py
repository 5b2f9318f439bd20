"""Estimates how long a job needs to finish its step and save, and warns of a short time limit or too many saves."""

import math
from collections.abc import Iterator

from launcher.job.cluster_values import slurm_seconds
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.plan.estimate import Estimate
from launcher.save_interval import SaveInterval
from launcher.store.checkpoints.reader import SAVED_BYTES_PER_PARAMETER

# A rank's rate is that of a slow core that hashes and writes. The other two are assumptions about shared storage.
_RANK_BYTES_PER_S = 2e8
_NODE_BYTES_PER_S = 1e9
_STORAGE_BYTES_PER_S = 1e10
# This is assumed for one uploader. Nodes with disks of their own each have one.
_UPLOAD_BYTES_PER_S = 2e8
# The size of a script's checkpoint is not known. At that rate, this is enough for 100 GB.
_SCRIPTS_UPLOAD_S = 600
# The step time and the save time are both estimates, and a save that is cut off is worth nothing.
_MARGIN = 2
# Above these limits, an option was more likely overlooked than chosen.
_MANY_TURNS = 20
_MANY_CHECKPOINTS = 10
_TIB = 2**40


def seconds_to_stop(job: Job, estimate: Estimate) -> float:
    rate = min(_RANK_BYTES_PER_S * job.world_size, _NODE_BYTES_PER_S * job.nodes, _STORAGE_BYTES_PER_S)
    size = SAVED_BYTES_PER_PARAMETER * job.model_spec.parameters
    return estimate.step_time_s + size / rate + (size / _UPLOAD_BYTES_PER_S if job.store else 0)


def enough_grace(job: Job, estimate: Estimate | None, settings: Settings) -> float:
    grace = _SCRIPTS_UPLOAD_S if job.store and job.script else 0
    if estimate and job.saves_checkpoints:
        grace = 60 * math.ceil(_MARGIN * seconds_to_stop(job, estimate) / 60)
    if "grace" in settings:
        return job.grace
    if job.time and (limit := slurm_seconds(job.time)):
        # Leave at least half of the time limit for training.
        grace = min(grace, limit // 2)
    return max(job.grace, float(grace))


def advise_on_stopping(job: Job, estimate: Estimate | None) -> Iterator[str]:
    if estimate is None or not job.saves_checkpoints:
        return
    needed = seconds_to_stop(job, estimate)
    if needed > job.grace:
        yield (
            f"A step and a save take about {needed:,.0f} s, and --grace is {job.grace:g} s, so a stop may save "
            f"nothing. Use --grace {math.ceil(_MARGIN * needed)}s."
        )


def advise_on_whole_run(job: Job, estimate: Estimate | None, steps_made: int, settings: Settings) -> Iterator[str]:
    if estimate is None or not job.saves_checkpoints:
        return
    steps = job.steps - steps_made
    total_s = steps * estimate.step_time_s
    limit_s = slurm_seconds(job.time) if job.time else 0
    if 0 < limit_s < 3600 and total_s > _MANY_TURNS * limit_s:
        yield (
            f"--time is {limit_s / 60:.3g} minutes, and the job takes roughly {total_s / 3600:,.0f} hours, so it would "
            "wait in the queue again and again. If you meant hours, write them as in --time 24h."
        )
    saves = _number_of_saves(job, steps, total_s)
    kept_bytes = saves * SAVED_BYTES_PER_PARAMETER * job.model_spec.parameters
    if "save_every" in settings and not job.keep and saves > _MANY_CHECKPOINTS and kept_bytes > _TIB:
        yield (
            f"The job keeps every checkpoint: about {saves:,} of them, or {kept_bytes / _TIB:,.1f} TiB in all. "
            "--keep 3 keeps only the newest three."
        )


def _number_of_saves(job: Job, steps: int, total_s: float) -> int:
    every = SaveInterval.of(job.save_every)
    if every.steps:
        return steps // every.steps
    if every.seconds:
        return min(steps, int(total_s / every.seconds))
    return 0
