"""Turns tokens into rows sorted by expert and back, and multiplies the rows by their experts' matrices."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function


def spread(tokens: Tensor, order: Tensor, top_k: int) -> Tensor:
    """Return a row for each choice in `order`. Choice `i` belongs to token `i // top_k`."""
    rows: Tensor = _Spread.apply(tokens, order, top_k)
    return rows


def collect(rows: Tensor, order: Tensor, top_k: int, token_count: int) -> Tensor:
    """Return the sum of each token's rows."""
    tokens: Tensor = _Collect.apply(rows, order, top_k, token_count)
    return tokens


def _summed_by_token(rows: Tensor, order: Tensor, top_k: int, token_count: int) -> Tensor:
    """Sum each token's rows in a fixed order.

    `index_add` would sum in another order each time, and a resumed run would not repeat the losses.
    """
    by_choice = rows.new_zeros(token_count * top_k, rows.shape[1]).index_copy_(0, order, rows)
    return by_choice.view(token_count, top_k, -1).sum(1)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, top_k: int) -> Tensor:
        ctx.save_for_backward(order)
        ctx.top_k, ctx.token_count = top_k, len(tokens)
        return tokens.index_select(0, order // top_k)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (order,) = ctx.saved_tensors
        return _summed_by_token(gradient, order, ctx.top_k, ctx.token_count), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, top_k: int, token_count: int) -> Tensor:
        ctx.save_for_backward(order)
        ctx.top_k = top_k
        return _summed_by_token(rows, order, top_k, token_count)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (order,) = ctx.saved_tensors
        return gradient.index_select(0, order // ctx.top_k), None, None, None


# ColossalAI's Gemini gathers a weight only for the operators that it can see.
@wrap_torch_function(lambda rows, weight, *_, **__: (rows, weight))
def grouped_product(rows: Tensor, weight: Tensor, ends: Tensor, *, is_down: bool, gradient_scale: float) -> Tensor:
    """Multiply each row by its expert's matrix.

    `weight` is [experts x inner width, hidden]. Expert `i` has the rows up to `ends[i]`, and may have none.
    """
    product: Tensor = _GroupedProduct.apply(rows, weight, ends, is_down, gradient_scale)
    return product


def _product(rows: Tensor, weight: Tensor, ends: Tensor, is_down: bool) -> Tensor:
    # Some frameworks pack a weight at an address that the GPU's kernel does not take.
    if weight.data_ptr() % 16:
        weight = weight.clone()
    matrices = weight.view(len(ends), -1, weight.shape[1])
    if not is_down:
        matrices = matrices.mT
    if not len(rows):
        return rows.new_empty(0, matrices.shape[2])
    return functional.grouped_mm(rows, matrices, offs=ends)


class _GroupedProduct(torch.autograd.Function):
    """Saves the weight itself for the backward pass. A view would keep alive the gathered copy that ZeRO 3 frees."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor, is_down: bool, gradient_scale: float) -> Tensor:
        ctx.save_for_backward(rows, weight, ends)
        ctx.is_down, ctx.gradient_scale = is_down, gradient_scale
        return _product(rows, weight, ends, is_down)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        rows, weight, ends = ctx.saved_tensors
        gradient = gradient.contiguous()
        for_rows = _product(gradient, weight, ends, not ctx.is_down)
        if not len(rows):
            return for_rows, torch.zeros_like(weight), None, None, None
        inner, outer = (rows, gradient) if ctx.is_down else (gradient, rows)
        if ctx.gradient_scale != 1:
            inner = inner * ctx.gradient_scale
        return for_rows, functional.grouped_mm(inner.T, outer, offs=ends).flatten(0, 1), None, None, None
