"""Plays a proxy's operations through torch.distributed: NCCL with device buffers on GPUs, gloo otherwise."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.problems import Failure
from launcher.proxy.program import IN_PLACE, MESSAGES, POINT_TO_POINT, Op, buffer_key
from launcher.worker.ranks import Ranks

_DTYPES = {2: torch.bfloat16, 4: torch.float32}


class Executor:
    def __init__(self, ops: Sequence[Op], ranks: Ranks) -> None:
        self.ops, self.ranks = ops, ranks
        self._join_groups()
        self._pending: dict[str, list[Any]] = defaultdict(list)
        distinct = {buffer_key(op): op for op in ops if op.kind in MESSAGES}
        buffers = {key: self._allocate(op) for key, op in distinct.items()}
        self._starts = {op: self._start(op, *buffers[buffer_key(op)]) for op in ops if op.kind in MESSAGES}
        # Built once, so that the timed loop only makes calls.
        self._steps = [self._step(op) for op in ops]

    def _join_groups(self) -> None:
        """Create every group and connect every pair, which all ranks must do in the same order."""
        me = self.ranks.rank
        own = {op.group.ranks for op in self.ops if op.kind in MESSAGES and op.kind not in POINT_TO_POINT}
        outgoing = {(me, op.group.ranks[0]) for op in self.ops if op.kind == "send"}
        incoming = {(op.group.ranks[0], me) for op in self.ops if op.kind == "recv"}
        known = self.ranks.from_first(set().union(*self.ranks.gather(own)))
        self.groups = {ranks: dist.new_group(list(ranks)) for ranks in sorted(known, key=list)}
        # NCCL runs a pair's messages in order, so two ranks that each post a receive first need a channel each way.
        self._upward, self._downward = dist.new_group(), dist.new_group()
        probe = torch.zeros(1, device=self.ranks.device)
        for source, target in sorted(outgoing | incoming):
            if source == me:
                dist.send(probe, target, self._channel(source, target))
            else:
                dist.recv(probe, source, self._channel(source, target))

    def _channel(self, source: int, target: int) -> Any:
        return self._upward if source < target else self._downward

    def _allocate(self, op: Op) -> tuple[Tensor, Tensor]:
        given = torch.zeros(op.values, dtype=_DTYPES[op.width], device=self.ranks.device)
        if op.kind in IN_PLACE:
            return given, given
        return given, given.new_zeros(op.values_out)

    def _start(self, op: Op, given: Tensor, result: Tensor) -> Callable[[], Any]:
        me, other = self.ranks.rank, op.group.ranks[0]
        if op.kind == "send":
            return partial(dist.isend, given, other, self._channel(me, other))
        if op.kind == "recv":
            return partial(dist.irecv, result, other, self._channel(other, me))
        calls: dict[str, Any] = {
            "all_reduce": partial(dist.all_reduce, given),
            "all_gather": partial(dist.all_gather_into_tensor, result, given),
            "reduce_scatter": partial(dist.reduce_scatter_tensor, result, given),
            "all_to_all": partial(dist.all_to_all_single, result, given),
        }
        return partial(calls[op.kind], group=self.groups[op.group.ranks], async_op=True)

    def _finish(self, *works: Any) -> None:
        for work in works:
            work.wait()
        # On a GPU, waiting only orders the stream. The sleep that stands for computation must wait too.
        if works and self.ranks.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def _wait(self, handle: str) -> None:
        self._finish(*self._pending.pop(handle, ()))

    def _step(self, op: Op, *, blocks: bool = False) -> Callable[[], None]:
        if op.kind == "compute":
            return partial(time.sleep, op.seconds)
        if op.kind == "wait":
            return partial(self._wait, op.handle)
        start = self._starts[op]
        if op.handle and (not blocks or op.kind in POINT_TO_POINT):
            return lambda: self._pending[op.handle].append(start())
        return lambda: self._finish(start())

    def run(self, *, overlaps: bool = True) -> list[float]:
        """Run one iteration. Return the time at its start, and at the end of each operation."""
        clock = time.perf_counter
        times = [clock()]
        steps = self._steps
        if not overlaps:
            steps = [self._step(op, blocks=True) for op in self.ops]
        for step in steps:
            step()
            times.append(clock())
        return times

    def check_values(self) -> int:
        """Run one iteration in which every message has its own known content. Return how many were checked."""
        pending = defaultdict(list)
        checked = 0
        for op in self.ops:
            if op.kind == "compute":
                continue
            if op.kind != "wait":
                given, result = self._allocate(op)
                given.copy_(_content(op, self.ranks.rank, op.values))
                if op.kind == "recv":
                    result.fill_(-1)
                pending[op.handle].append((op, result, given, self._start(op, given, result)()))
                if op.handle:
                    continue  # A later wait finishes it.
            for done, result, _, work in pending.pop(op.handle, ()):
                self._finish(work)
                self._verify(done, result)
                checked += 1
        return checked

    def _verify(self, op: Op, result: Tensor) -> None:
        me, members = self.ranks.rank, op.group.ranks
        if op.kind == "send":
            given = [_content(op, me, op.values)]
        else:
            given = [_content(op, rank, op.values) for rank in members]
        if op.kind in ("reduce_scatter", "all_to_all"):
            given = [content.chunk(len(members))[members.index(me)] for content in given]
        expected = torch.stack(given).sum(0) if "reduce" in op.kind else torch.cat(given)
        # Sums of whole numbers are exact in fp32, and rounded in 16 bits.
        is_rounded = op.width == 2 and "reduce" in op.kind
        if not torch.allclose(result.float().cpu(), expected, rtol=0.05 if is_rounded else 0, atol=0):
            raise Failure(f"A {op.kind} of {op.bytes:,} bytes in the {op.group.label} group delivered wrong values.")


def _content(op: Op, rank: int, values: int) -> Tensor:
    return ((torch.arange(values) + 7 * rank + op.values) % 13).float()
