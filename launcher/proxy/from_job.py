"""Turns a job's step into a proxy, by putting the planner's messages in the order in which a rank would meet them."""

from collections.abc import Sequence
from typing import get_args

from launcher.job.spec import Job
from launcher.layout import Stage
from launcher.plan import traffic
from launcher.plan.hardware import Hardware
from launcher.plan.sizes import state_layout
from launcher.plan.timing import micro_batch_seconds, optimizer_seconds
from launcher.plan.traffic import Transfer, axis_of, step_traffic
from launcher.proxy.program import Group, Program, peer
from launcher.units import BYTES


def pipeline_order(stage: int, stages: int, chunks: int, micro_batches: int) -> list[tuple[str, int]]:
    """Return a stage's passes in 1F1B order, each with the number of this rank's chunk that makes it.

    The order is interleaved if there are several chunks.
    """
    passes = micro_batches * chunks
    ahead = stages - stage - 1
    warmup = min(passes, ahead if chunks == 1 else 2 * ahead + (chunks - 1) * stages)
    forward = [("forward", index // stages % chunks) for index in range(passes)]
    backward = [("backward", chunks - 1 - chunk) for _, chunk in forward]
    steady = [one for pair in zip(forward[warmup:], backward, strict=False) for one in pair]
    return [*forward[:warmup], *steady, *backward[passes - warmup :]]


class _Writer:
    def __init__(self, job: Job, program: Program, rank: int) -> None:
        self.job, self.program, self.rank = job, program, rank
        layout = state_layout(job)
        self.groups = {name: Group(name, axis_of(layout, name).group_of(rank)) for name in get_args(traffic.Group)}
        self.groups["tied"] = Group("tied", layout.pipeline_ends(rank))

    def neighbour(self, step: int) -> Group:
        return peer("pipeline", self.job.layout.pipeline.neighbour(self.rank, step))

    def play(self, transfers: Sequence[Transfer], seconds: float, slices: int) -> None:
        """Spread the messages evenly over `slices` of computation, one for each layer."""
        for index in range(slices):
            due = []
            for transfer in transfers:
                times = round(transfer.times * (index + 1) / slices) - round(transfer.times * index / slices)
                due += [transfer] * times
            for transfer in due:
                if transfer.can_overlap:
                    self.message(transfer, handle="layer")
            if seconds:
                self.program.compute(1e6 * seconds / slices)
            for transfer in due:
                if not transfer.can_overlap:
                    self.message(transfer, handle="")
            self.program.wait("layer")

    def message(self, transfer: Transfer, handle: str) -> None:
        group, width = self.groups[transfer.group], BYTES[transfer.dtype]
        shares = 1 if transfer.kind == "all_reduce" else len(group.ranks)
        self.program.message(transfer.kind, transfer.size / width / shares, group, handle, width)


def write_job(job: Job, hardware: Hardware, program: Program, rank: int) -> None:
    writer, layers = _Writer(job, program, rank), job.model_spec.layers
    number = job.layout.pipeline.coordinate(rank)
    stage = job.layout.stages(layers)[number]
    spans = job.layout.chunks_of_stage(number, layers)
    chunks = [Stage(number, len(span), is_first=span.start == 0, is_last=span.stop == layers) for span in spans]
    schedules = [step_traffic(job.changed(interleave=1), chunk) for chunk in chunks]
    work = [micro_batch_seconds(job, hardware, chunk) for chunk in chunks]
    for phase, index in pipeline_order(number, job.pp, job.interleave, job.accum):
        chunk = chunks[index]
        step = 1 if phase == "forward" else -1
        forward_s = (work[index]["compute"] + work[index]["memory_traffic"]) / 3
        seconds = forward_s if phase == "forward" else 2 * forward_s + work[index]["recompute"]
        # Whatever a chunk sends in one direction, it receives in the other.
        sends = {t.phase: t for t in schedules[index] if t.kind == "send"}
        width = BYTES[job.precision]
        if opposite := sends.get("backward" if phase == "forward" else "forward"):
            program.message("recv", opposite.size / width, writer.neighbour(-step), width=width)
        writer.play([t for t in schedules[index] if t.phase == phase and t.kind != "send"], seconds, chunk.layers)
        if phase in sends:
            program.message("send", sends[phase].size / width, writer.neighbour(step), "sends", width)
    program.wait("sends")
    once = step_traffic(job, stage)
    writer.play([t for t in once if t.phase == "gradients"], 0, 1)
    program.compute(1e6 * optimizer_seconds(job, hardware, stage))
    writer.play([t for t in once if t.phase == "update"], 0, 1)
