"""Differentiable collectives for the parallelism inside the model. All work on the first axis."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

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


class GatherLinear(torch.autograd.Function):
    """`linear(all_gather(x))` for each of several layers, given as weight, bias, weight, bias and so on.

    It saves only this rank's tokens, and gathers again for the weights' gradients.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.save_for_backward(x, *weights)
        ctx.group, ctx.has_bias = group, [bias is not None for bias in biases]
        whole = all_gather(x, group)
        return tuple(functional.linear(whole, weight, bias) for weight, bias in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        whole = all_gather(x, ctx.group)
        for_parameters: list[Tensor | None] = []
        for gradient, has_bias in zip(gradients, ctx.has_bias, strict=True):
            for_parameters += [gradient.T @ whole, gradient.sum(0) if has_bias else None]
        del whole
        for_x = gradients[0] @ weights[0]
        for gradient, weight in zip(gradients[1:], weights[1:], strict=True):
            for_x += gradient @ weight
        return reduce_scatter(for_x, ctx.group), None, *for_parameters
