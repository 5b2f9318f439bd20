"""Implements expert parallelism: each row travels to the rank that holds its expert, and the result travels back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.worker.parallel.collectives import all_to_all

# Takes rows in the order of their experts, and how many each expert has.
RunExperts = Callable[[Tensor, Tensor], Tensor]


class ExpertParallel:
    def __init__(self, group: dist.ProcessGroup | None = None, gradient_scale: float = 1.0) -> None:
        """Spread the experts over `group`. Without one, this rank holds every expert.

        The gradients of the experts' weights are multiplied by `gradient_scale`.
        """
        self.group, self.gradient_scale = group, gradient_scale

    def run(self, own_experts: RunExperts, rows: Tensor, counts: Tensor) -> Tensor:
        """Run each row through its expert. `counts` has the number of rows for each expert of the whole group."""
        if self.group is None:
            return own_experts(rows, counts)
        leaving = counts.view(self.group.size(), -1)
        arriving = all_to_all(leaving, self.group)
        # The host has to know the messages' sizes, so it waits here for the GPU.
        sent, received = torch.stack([leaving, arriving]).sum(2).tolist()
        rows = _UnevenAllToAll.apply(rows, sent, received, self.group)
        # The rows arrive sender by sender, and are needed expert by expert.
        experts = torch.arange(arriving.shape[1], device=rows.device).repeat(self.group.size())
        order = experts.repeat_interleave(arriving.flatten(), output_size=len(rows)).argsort(stable=True)
        results = own_experts(rows.index_select(0, order), arriving.sum(0)).index_select(0, order.argsort())
        returned: Tensor = _UnevenAllToAll.apply(results, received, sent, self.group)
        return returned


def _send_rows(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    arrived = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived


class _UnevenAllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        return _send_rows(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _send_rows(gradient, *ctx.way_back), None, None, None
