"""What one pipeline stage's rank holds of the model, before ZeRO divides it."""

from functools import lru_cache
from typing import NamedTuple

from launcher.job.spec import Job, split_layers

BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
# In values. Smaller messages waste a link's time on latency, and larger ones only cost memory.
_SMALLEST_BUCKET = 2**22
LARGEST_BUCKET = 200_000_000


class Stage(NamedTuple):
    number: int
    # How many stages are like this one.
    alike: int
    layers: int
    is_first: bool
    is_last: bool


@lru_cache(1024)
def kinds_of_stage(layers: int, pp: int, interleave: int) -> tuple[Stage, ...]:
    """Each kind by its earliest stage, which has the most micro-batches in flight."""
    spans = split_layers(layers, pp * interleave)
    kinds: dict[tuple[int, bool, bool], list[int]] = {}
    for stage in range(pp):
        kinds.setdefault((sum(map(len, spans[stage::pp])), stage == 0, stage == pp - 1), []).append(stage)
    return tuple(Stage(stages[0], len(stages), *kind) for kind, stages in kinds.items())


def stages_of(job: Job) -> tuple[Stage, ...]:
    return kinds_of_stage(job.layers, job.pp, job.interleave)


def block_parameters(job: Job) -> int:
    """Norms and the row layers' biases are whole on every tensor rank."""
    return (12 * job.hidden**2 + 7 * job.hidden) // job.mp + 6 * job.hidden


def end_parameters(job: Job, stage: Stage) -> int:
    rows = job.vocab_rows * (stage.is_first or stage.is_last) + job.max_positions * stage.is_first + 2 * stage.is_last
    return rows * job.hidden


def stage_parameters(job: Job, stage: Stage) -> int:
    return stage.layers * block_parameters(job) + end_parameters(job, stage)


def bucket_size(job: Job) -> int:
    """DeepSpeed sends a bucket when it is full, so only a model that fills several overlaps them with computation.

    It also allocates whole buckets, so a tiny model gets one of its own size.
    """
    held = job.parameters // (job.mp * job.pp)
    return max(1024, min(held, LARGEST_BUCKET, max(_SMALLEST_BUCKET, held // 8)))


def shards_of(job: Job) -> int:
    """Over how many ranks the optimizer's state is divided."""
    is_sharded_anyway = job.backend == "deepspeed" and job.pp > 1 and job.precision == "bf16"
    return job.shard_size if job.zero or is_sharded_anyway else 1
