"""The messages that one rank sends in one optimizer step. It describes the traffic, and knows nothing of hardware."""

from typing import Literal, NamedTuple

from launcher.job.spec import Job
from launcher.plan.sizes import BYTES, Stage, block_parameters, end_parameters, shards_of

Kind = Literal["all_reduce", "all_gather", "reduce_scatter", "send"]
# `shard` and `replica` are the two axes of the data-parallel ranks. `tied` joins the first and last stages.
Group = Literal["tensor", "shard", "replica", "pipeline", "tied"]
# `forward` and `backward` come with every micro-batch. `gradients` and `update` come once, in that order.
Phase = Literal["forward", "backward", "gradients", "update"]


class Transfer(NamedTuple):
    phase: Phase
    kind: Kind
    group: Group
    # The whole tensor's: a gather's result, or a scatter's input. Every send is met by a receive of the same size.
    size: float
    dtype: str
    times: float
    # Whether there is computation that does not wait for it.
    can_overlap: bool = False


def group_size(job: Job, group: Group) -> int:
    sizes = {"tensor": job.mp, "shard": shards_of(job), "replica": job.dp // shards_of(job)}
    return sizes.get(group, min(2, job.pp))


def step_schedule(job: Job, stage: Stage) -> list[Transfer]:
    transfers = _tensor_transfers(job, stage) if job.mp > 1 else []
    if job.pp > 1:
        transfers += _pipeline_transfers(job, stage)
    if job.dp > 1:
        transfers += _data_transfers(job, block_parameters(job), stage.layers)
        ends = _data_transfers(job, end_parameters(job, stage), int(stage.is_first or stage.is_last))
        # The embedding is needed again as the backward pass starts, so it stays gathered.
        transfers += [transfer for transfer in ends if (transfer.phase, transfer.kind) != ("backward", "all_gather")]
    return [transfer for transfer in transfers if transfer.times and group_size(job, transfer.group) > 1]


def _tensor_transfers(job: Job, stage: Stage) -> list[Transfer]:
    vector = job.hidden * BYTES[job.precision]
    size = job.batch * job.seq * vector
    # A block has two column layers and two row layers, and the output layer is one more column layer.
    rows, columns = 2 * stage.layers, 2 * stage.layers + stage.is_last
    redone = rows * (job.recompute == "full")
    # Recomputing stops at the last tensor that the backward pass needs, which is before a chunk's last sum.
    sums_redone = redone - (redone > 0 and not job.dropout) * -(-stage.layers // job.ckpt_layers)
    transfers = [
        Transfer("forward", "all_reduce", "tensor", size, job.precision, stage.is_first),
        Transfer("forward", "all_gather", "tensor", 8 * job.batch * job.seq * job.mp, "fp32", stage.is_last),
    ]
    if not job.sequence_parallel:
        return [
            *transfers,
            Transfer("forward", "all_reduce", "tensor", size, job.precision, rows),
            Transfer("backward", "all_reduce", "tensor", size, job.precision, sums_redone),
            Transfer("backward", "all_reduce", "tensor", size, job.precision, columns, can_overlap=True),
        ]
    return [
        *transfers,
        Transfer("forward", "all_gather", "tensor", size, job.precision, columns),
        Transfer("forward", "reduce_scatter", "tensor", size, job.precision, rows),
        Transfer("backward", "all_gather", "tensor", size, job.precision, redone + rows + stage.is_first),
        Transfer("backward", "reduce_scatter", "tensor", size, job.precision, sums_redone),
        Transfer("backward", "all_gather", "tensor", size, job.precision, columns, can_overlap=True),
        Transfer("backward", "reduce_scatter", "tensor", size, job.precision, columns, can_overlap=True),
        # Each rank has seen only its own tokens' share of the gradients of the norms, and of the row layers' biases.
        Transfer("backward", "all_reduce", "tensor", 2 * vector, job.precision, columns),
        Transfer("backward", "all_reduce", "tensor", vector, job.precision, rows),
    ]


def _pipeline_transfers(job: Job, stage: Stage) -> list[Transfer]:
    size = job.batch * job.seq * job.hidden * BYTES[job.precision] / (job.mp if job.sequence_parallel else 1)
    # FSDP sums the tied table's gradient after it has been sharded.
    tied_dtype, shards = ("fp32", shards_of(job)) if job.backend == "fsdp" else (job.grad_dtype, 1)
    table = job.vocab_rows * job.hidden * BYTES[tied_dtype] / shards
    return [
        Transfer("forward", "send", "pipeline", size, job.precision, job.interleave - stage.is_last, can_overlap=True),
        Transfer(
            "backward", "send", "pipeline", size, job.precision, job.interleave - stage.is_first, can_overlap=True
        ),
        Transfer("gradients", "all_reduce", "tied", table, tied_dtype, stage.is_first or stage.is_last),
    ]


def _data_transfers(job: Job, count: int, times: int) -> list[Transfer]:
    weights, gradients = count * BYTES[job.precision], count * BYTES[job.grad_dtype]
    # A pipeline reduces once, after its last backward pass, with nothing left to hide behind.
    reduces: Phase = "backward" if job.zero >= 2 and job.pp == 1 else "gradients"
    # Below stage 2, DeepSpeed and ColossalAI give every rank the whole sum.
    kind: Kind = "reduce_scatter" if job.backend == "fsdp" or job.zero >= 2 else "all_reduce"
    transfers = [
        Transfer(reduces, kind, "shard", gradients, job.grad_dtype, times, can_overlap=job.pp == 1),
        Transfer(
            "gradients",
            "all_reduce",
            "replica",
            gradients / shards_of(job),
            job.grad_dtype,
            times,
            can_overlap=job.pp == 1,
        ),
    ]
    if job.zero < 3:
        return [
            *transfers,
            Transfer("update", "all_gather", "shard", weights, job.precision, times, can_overlap=job.backend == "fsdp"),
        ]
    phases: tuple[Phase, ...] = ("forward", "backward")
    return transfers + [
        Transfer(phase, "all_gather", "shard", weights, job.precision, times, can_overlap=True) for phase in phases
    ]
