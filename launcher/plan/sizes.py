"""Works out what one pipeline stage's rank holds of the model."""

from functools import lru_cache

from launcher.backends import backend_of
from launcher.backends.footprint import Holdings
from launcher.job.spec import Job
from launcher.layout import Layout, Stage


def kinds_of_stage(job: Job) -> dict[Stage, int]:
    """Count the stages of each kind. The earliest stands for its kind, as it has the most micro-batches in flight."""
    return _kinds_of_stage(job.layout, job.model_spec.layers)


@lru_cache(maxsize=1024)
def _kinds_of_stage(layout: Layout, layers: int) -> dict[Stage, int]:
    alike: dict[Stage, list[Stage]] = {}
    for stage in layout.stages(layers):
        alike.setdefault(stage._replace(number=0), []).append(stage)
    return {stages[0]: len(stages) for stages in alike.values()}


def held_by(job: Job, stage: Stage) -> Holdings:
    model = job.model_spec
    experts = model.expert_parameters(job.layout)
    one_block, ends = model.block_parameters(job.mp) + experts, model.end_parameters(job.mp, stage)
    total = stage.layers * one_block + ends
    shards: float = backend_of(job).state_shards(job)
    spread = 0
    if job.ep > 1:
        spread = stage.layers * experts
        shards = total / ((total - spread) / shards + spread / state_layout(job).expert_shard.size)
    largest = in_block = model.largest_block_matrix(job.layout)
    if stage.is_first or stage.is_last:
        largest = max(largest, table_values(job))
    head = table_values(job) if stage.is_last and not model.tied_tensor else 0
    inlets = 2 * job.interleave - stage.is_first - stage.is_last
    return Holdings(total, one_block, ends, stage.layers, largest, shards, head, inlets, in_block, spread)


def table_values(job: Job) -> int:
    return job.model_spec.vocab_rows(job.mp) * job.model_spec.hidden


def expert_rows(job: Job) -> float:
    """Return the rows that a rank's experts get from one micro-batch in one block, if the load is even."""
    mixture = job.model_spec.mixture
    return job.micro_batch_tokens * mixture.rows_per_token(job.layout) if mixture else 0


def state_layout(job: Job) -> Layout:
    """Return the job's layout with the shard axis as the backend really uses it."""
    return job.layout.sharded_over(backend_of(job).state_shards(job))
