"""The memory of the fullest GPU, and of its host, as each backend keeps it."""

from typing import NamedTuple

from launcher.job.spec import Job
from launcher.plan.hardware import GIB, Hardware
from launcher.plan.sizes import (
    BYTES,
    Stage,
    block_parameters,
    bucket_size,
    end_parameters,
    shards_of,
    stage_parameters,
    stages_of,
)

# Even when memory is tight, the allocator's blocks are rounded up and split.
_FRAGMENTATION = 0.05
_LOSS_SLICE_BYTES = 2 * 4 * 2**24
# DeepSpeed converts ZeRO 3's gradients to fp32 in groups of this many, and keeps as many parameters gathered.
_ZERO_3_GROUP = 10**9
_GEMINI_CHUNK = 32 * 2**20
_HOST_PROCESS_BYTES = 4 * GIB


class States(NamedTuple):
    parameters: float
    gradients: float
    optimizer: float


class Memory(NamedTuple):
    parts: dict[str, int]
    host_parts: dict[str, int]
    # Without the cache that the allocator gives back when it must.
    needed: int


def zero_states(count: float, stage: int, shards: int, widths: States) -> States:
    """The ZeRO paper's arithmetic, for `widths` bytes per parameter."""
    return States(
        *(count * width / (shards if stage >= least else 1) for width, least in zip(widths, (3, 2, 1), strict=True))
    )


def layer_activations(job: Job, recompute: str) -> float:
    """Bytes that one block saves for one micro-batch, as counted by Korthikanti et al. (2022)."""
    width, tokens = BYTES[job.precision], job.batch * job.seq
    whole = tokens * job.hidden / (job.mp if job.sequence_parallel else 1)
    if recompute == "full":
        return width * whole / job.ckpt_layers
    saved = (4 * width + 2 * (job.dropout > 0)) * whole + 12 * width * tokens * job.hidden / job.mp
    return saved + (_scores(job) if recompute == "none" else 0)


def _scores(job: Job) -> float:
    """The softmax's output and, with dropout, its mask and its result."""
    width = BYTES[job.precision]
    count = job.batch * job.seq**2 * job.heads / job.mp if job.attention == "plain" else 0
    return count * (width + (1 + width) * (job.dropout > 0))


def micro_batches_in_flight(job: Job, stage: Stage) -> float:
    """In units of one micro-batch through all of the stage's layers."""
    ahead = job.pp - stage.number
    if job.interleave > 1:
        return min(job.accum, (2 * (ahead - 1) + (job.interleave - 1) * job.pp + 1) / job.interleave)
    return min(job.accum, ahead)


def _model_states(job: Job, stage: Stage) -> tuple[States, float, float, float]:
    """The states; the gathered copies of layers; buffers that last; and buffers of the optimizer's step alone."""
    count, shards = stage_parameters(job, stage), shards_of(job)
    width, grad_width = BYTES[job.precision], BYTES[job.grad_dtype]
    moments = 2 + 8 / 256 if job.optimizer == "adamw8bit" else 8
    block, ends = block_parameters(job), end_parameters(job, stage)
    live = ends + min(2, stage.layers) * block
    if job.backend == "fsdp":
        # Its sharded fp32 parameters are the master weights.
        states = zero_states(count, 3, shards, States(4, 4, moments))
        waits_to_reduce = job.pp > 1 or (job.zero < 2 and job.accum > 1)
        gradients = max(states.gradients, count * grad_width * waits_to_reduce)
        gathered = (live if job.zero == 3 and job.pp == 1 else count) * width
        return states._replace(gradients=gradients), gathered, block * grad_width, 0

    has_masters = width == 2 or job.zero > 0
    states = zero_states(count, max(job.zero, shards > 1), shards, States(width, grad_width, moments + 4 * has_masters))
    widened = 4 * count / shards * (grad_width == 2)
    if job.backend == "colossalai":
        if job.zero < 3:
            return states, 0, min(count, 12 * 2**20) * 2 * width * (job.zero > 0), widened
        # Without accumulation, Gemini writes gradients over the 16-bit weights.
        states = states._replace(gradients=states.gradients * (job.accum > 1))
        return states, min(count, 2 * max(ends, block, _GEMINI_CHUNK)) * width, 0, 4 * max(ends, block) / shards
    # A tensor that is larger than a bucket is reduced whole.
    bucket = max(bucket_size(job), ends) * grad_width
    if job.zero == 3:
        gathered = max(live, min(count, _ZERO_3_GROUP)) * width
        return states, gathered, bucket + block * width, min(widened, 4 * _ZERO_3_GROUP)
    if job.zero == 1 and job.precision == "bf16" and grad_width == 4 and job.offload == "none":
        # Its bf16 optimizer keeps the 16-bit gradients beside their fp32 sums.
        return states._replace(gradients=count * (4 + width)), 0, bucket, 0
    return states, 0, 2 * bucket, widened


def _stage_memory(job: Job, stage: Stage) -> tuple[dict[str, float], dict[str, float]]:
    states, gathered, buffers, step_buffers = _model_states(job, stage)
    # Each gradient is made whole before it is added to the sum.
    buffers += BYTES[job.precision] * max(end_parameters(job, stage), 4 * job.hidden**2 / job.mp * (job.accum > 1))
    host = States(0, 0, 0)
    if job.offload != "none" or job.placement == "auto":
        share = 4 * stage_parameters(job, stage) / shards_of(job)
        host = States(states.parameters * (job.offload != "optimizer"), share, states.optimizer)
        stays_whole = job.zero < 2 or job.pp > 1 or (job.backend == "colossalai" and job.zero == 2)
        states, step_buffers = States(states.parameters - host.parameters, states.gradients * stays_whole, 0), 0
    width, tokens = BYTES[job.precision], job.batch * job.seq
    saved = stage.layers * layer_activations(job, job.recompute) * micro_batches_in_flight(job, stage)
    redone = {
        "none": 0,
        "selective": _scores(job),
        "full": min(job.ckpt_layers, stage.layers) * layer_activations(job, "none"),
    }
    # The backward pass holds the gradients of the widest activation, and of the scores, on their way through.
    working = redone[job.recompute] + 8 * width * tokens * job.hidden / job.mp + 2 * _scores(job)
    if job.backend == "fsdp":
        # A block's whole gradients take the place of its activations as they are made, until they are reduced.
        working = max(working, width * block_parameters(job))
    values = tokens * job.vocab_rows * stage.is_last
    logits = 2 * width * values + min(_LOSS_SLICE_BYTES, 8 * values)
    # Padding them takes a copy of the table.
    logits += width * job.vocab * job.hidden * (stage.is_last and job.logit_padding > 0)
    # The logits are gone before any block's backward pass begins, and all activations before the optimizer's step.
    activations, logits = (saved, logits) if logits > working else (saved + working, 0)
    if step_buffers > activations + logits:
        buffers, activations, logits = buffers + step_buffers, 0, 0
    parts = {**states._asdict(), "activations": activations, "logits": logits, "gathered": gathered, "buffers": buffers}
    return parts, host._asdict()


def estimate_memory(job: Job, hardware: Hardware) -> Memory:
    stages = [_stage_memory(job, stage) for stage in stages_of(job)]
    parts, host = max(stages, key=lambda stage: sum(stage[0].values()))
    tensors, runtime = sum(parts.values()), hardware.runtime_gib * GIB
    needed = runtime + tensors * (1 + _FRAGMENTATION)
    total = max(needed, min(hardware.memory_gib * GIB, runtime + tensors * (1 + hardware.allocator_cache)))
    parts |= {"allocator": total - runtime - tensors, "runtime": runtime}
    host["runtime"] = _HOST_PROCESS_BYTES * (job.device != "cpu")
    return Memory(
        {name: round(size) for name, size in parts.items()},
        {name: round(size * job.gpus) for name, size in host.items()},
        round(needed),
    )
