"""Differentiable collectives for tensor and sequence parallelism. All work on the first axis."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Collective = Callable[[Tensor, dist.ProcessGroup], Tensor]


def keep(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return x.view_as(x)


def all_reduce(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def all_gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    whole = x.new_empty(len(x) * group.size(), *x.shape[1:])
    dist.all_gather_into_tensor(whole, x.contiguous(), group=group)
    return whole


def reduce_scatter(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    share = x.new_empty(len(x) // group.size(), *x.shape[1:])
    dist.reduce_scatter_tensor(share, x.contiguous(), group=group)
    return share


def own_share(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return x.chunk(group.size())[group.rank()].clone()


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup, forward: Collective, backward: Collective) -> Tensor:
        ctx.group, ctx.backward_collective = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.backward_collective(gradient, ctx.group), None, None, None


def exchange(x: Tensor, group: dist.ProcessGroup, *, forward: Collective, backward: Collective) -> Tensor:
    result: Tensor = _Exchange.apply(x, group, forward, backward)
    return result


class GatherLinear(torch.autograd.Function):
    """`linear(all_gather(x))` that saves only this rank's tokens, and gathers again for the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: dist.ProcessGroup) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.group, ctx.has_bias = group, bias is not None
        return torch.nn.functional.linear(all_gather(x, group), weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        for_weight = gradient.T @ all_gather(x, ctx.group)
        for_bias = gradient.sum(0) if ctx.has_bias else None
        return reduce_scatter(gradient @ weight, ctx.group), for_weight, for_bias, None
