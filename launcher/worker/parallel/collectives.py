"""Provides differentiable collectives for the parallelism inside the model. All work on the first axis."""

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


def all_reduce_in_place(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Sum over the group in place. `x` must be contiguous, and nothing else may read it afterwards."""
    if torch.compiler.is_compiling():
        # The compiler refuses a change to an input here, and leaves the copy out by itself.
        return all_reduce(x, group)
    dist.all_reduce(x, group=group)
    return x.view_as(x)


def all_gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    whole = x.new_empty(len(x) * group.size(), *x.shape[1:])
    dist.all_gather_into_tensor(whole, x.contiguous(), group=group)
    return whole


def reduce_scatter(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    share = x.new_empty(len(x) // group.size(), *x.shape[1:])
    dist.reduce_scatter_tensor(share, x.contiguous(), group=group)
    return share


def all_to_all(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    arrived = x.new_empty(x.shape)
    dist.all_to_all_single(arrived, x.contiguous(), group=group)
    return arrived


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
