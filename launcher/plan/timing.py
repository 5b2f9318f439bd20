"""The time of one optimizer step: computation, memory traffic, the schedule's messages and the pipeline's bubble."""

from launcher.job.spec import Job
from launcher.plan.hardware import Hardware
from launcher.plan.schedule import Transfer, group_size, step_schedule
from launcher.plan.sizes import BYTES, Stage, shards_of, stage_parameters, stages_of

# How often a fused implementation reads or writes each value, in the forward pass. The backward pass takes more.
_STREAM_PASSES = 10
_MLP_PASSES = 2
_SCORE_PASSES = 4
_LOGIT_PASSES = 5
_BACKWARD_TRAFFIC = 1.5
# All of that for one token of one unsharded block, there and back, in units of the hidden size.
ELEMENTWISE_VALUES = (_STREAM_PASSES + 4 * _MLP_PASSES) * (1 + _BACKWARD_TRAFFIC)
# Weights and two moments read and written, the gradient read twice, and the 16-bit copy.
_OPTIMIZER_BYTES = 34
_PART_OF = {"tensor": "tensor", "shard": "data", "replica": "data", "pipeline": "pipeline", "tied": "pipeline"}
PARTS = ("compute", "memory_traffic", "recompute", "tensor", "data", "pipeline", "bubble", "optimizer", "offload")


def transfer_seconds(job: Job, hardware: Hardware, transfer: Transfer) -> float:
    """One transfer, over the slowest links that its group crosses."""
    size, shards = group_size(job, transfer.group), shards_of(job)
    stride = {"tensor": 1, "shard": job.mp, "replica": job.mp * shards}.get(transfer.group, job.mp * job.dp)
    span = size if transfer.group in ("tensor", "shard", "replica") else job.pp
    nodes = 1 if job.nodes == 1 else min(size, -(-span * stride // job.gpus))
    link = 1e9 * hardware.link_gb_s * hardware.link_efficiency
    # Every rank of a node talks at once, so each has its share of the network.
    network = 1e9 / 8 * hardware.network_gbps * hardware.network_efficiency / max(job.gpus, hardware.gpus_per_node)
    latency = 1e-6 * (hardware.link_latency_us if nodes == 1 else hardware.network_latency_us)
    if transfer.kind == "send":
        return latency + transfer.size / (link if nodes == 1 else network)
    local = size / nodes
    # A ring passes all but one share through each rank, and leaves a node through all of its members' ports.
    seconds = (
        transfer.size * (size - 1) / size / min(link if local > 1 else network, network * local if nodes > 1 else link)
    )
    return (seconds + latency * (nodes + local - 2)) * (2 if transfer.kind == "all_reduce" else 1)


def _matmul_seconds(hardware: Hardware, peak: float, rows: float, inner: float, columns: float) -> float:
    # Each short side means more loading for the same arithmetic.
    slowdown = 1 + hardware.matmul_knee * (1 / rows + 1 / inner + 1 / columns)
    return 2 * rows * inner * columns * slowdown / (peak * hardware.matmul_efficiency)


def micro_batch_seconds(job: Job, hardware: Hardware, stage: Stage) -> dict[str, float]:
    """One micro-batch through a stage and back, without communication."""
    peak, tokens, hidden, own = hardware.peak_flops(job), job.batch * job.seq, job.hidden, job.hidden / job.mp
    per_value = BYTES[job.precision] / (1e9 * hardware.memory_gb_s * hardware.memory_efficiency)
    shapes = ((hidden, 3 * own), (own, hidden), (hidden, 4 * own), (4 * own, hidden))
    linear = sum(_matmul_seconds(hardware, peak, tokens, *shape) for shape in shapes)
    heads, width = job.batch * job.heads / job.mp, hidden / job.heads
    if job.attention == "flash":
        # It skips the masked half, and computes the scores again on the way back.
        slowdown = 1 + hardware.matmul_knee / job.seq
        core, core_back, scores = (
            2 * tokens * job.seq * own * slowdown / (peak * hardware.attention_efficiency),
            2.5,
            0.0,
        )
    else:
        core, core_back = 2 * heads * _matmul_seconds(hardware, peak, job.seq, width, job.seq), 2
        scores = _SCORE_PASSES * heads * job.seq**2 * per_value
    stream = tokens * (own if job.sequence_parallel else hidden)
    traffic = scores + (_STREAM_PASSES * stream + _MLP_PASSES * 4 * tokens * own) * per_value
    head = _matmul_seconds(hardware, peak, tokens, hidden, job.vocab_rows) * stage.is_last
    logits = _LOGIT_PASSES * tokens * job.vocab_rows * per_value * stage.is_last
    redone = {"none": 0, "selective": core + scores, "full": linear + core + traffic}[job.recompute]
    return {
        "compute": stage.layers * (3 * linear + (1 + core_back) * core) + 3 * head,
        "memory_traffic": stage.layers * (1 + _BACKWARD_TRAFFIC) * traffic + logits,
        "recompute": stage.layers * redone,
    }


def optimizer_seconds(job: Job, hardware: Hardware, stage: Stage) -> float:
    # On the host, all the ranks of a node share one memory bus.
    gb_s = (
        hardware.memory_gb_s * hardware.memory_efficiency
        if job.offload == "none"
        else hardware.host_memory_gb_s / job.gpus
    )
    return _OPTIMIZER_BYTES * stage_parameters(job, stage) / shards_of(job) / (1e9 * gb_s)


def _stage_seconds(job: Job, hardware: Hardware, stage: Stage) -> tuple[dict[str, float], dict[str, float]]:
    """By part: for each micro-batch, and once per step."""
    each, once = dict.fromkeys(PARTS, 0.0) | micro_batch_seconds(job, hardware, stage), dict.fromkeys(PARTS, 0.0)
    work = sum(each.values())
    # The computation that is left to hide each phase's messages. Once-a-step ones have one micro-batch's.
    cover = {"forward": work / 3, "backward": 2 * work / 3, "gradients": 2 * work / 3, "update": work / 3}
    for transfer in step_schedule(job, stage):
        seconds = transfer.times * transfer_seconds(job, hardware, transfer)
        hidden = min(cover[transfer.phase], hardware.overlap * seconds) * transfer.can_overlap
        cover[transfer.phase] -= hidden
        (each if transfer.phase in ("forward", "backward") else once)[_PART_OF[transfer.group]] += seconds - hidden
    share, width = stage_parameters(job, stage) / shards_of(job), BYTES[job.precision]
    once["optimizer"] = optimizer_seconds(job, hardware, stage)
    if job.offload != "none":
        per_byte = share / (1e9 * hardware.host_link_gb_s)
        (each if job.zero >= 2 else once)["offload"] += 4 * per_byte
        (each if job.zero == 3 and job.offload == "all" else once)["offload"] += 2 * width * per_byte
    return each, once


def step_seconds(job: Job, hardware: Hardware) -> dict[str, float]:
    """By part. The slowest stage sets the pace, and the first micro-batch's way through the others is the bubble."""
    stages = [(stage.alike, *_stage_seconds(job, hardware, stage)) for stage in stages_of(job)]
    slowest = max((each for _, each, _ in stages), key=lambda each: sum(each.values()))
    last_to_finish = max((once for *_, once in stages), key=lambda once: sum(once.values()))
    parts = {part: job.accum * slowest[part] + last_to_finish[part] for part in PARTS}
    all_stages = sum(alike * sum(each.values()) for alike, each, _ in stages)
    return parts | {"bubble": (all_stages - sum(slowest.values())) / job.interleave}
