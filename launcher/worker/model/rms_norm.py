"""Computes RMSNorm in fp32, and saves one tensor of the input's type. On a CPU, torch's own saves fp32 copies."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.device.type == "cuda":
        return functional.rms_norm(x, weight.shape, weight, eps)
    unit: Tensor = _ToUnitSize.apply(x, eps)
    # Multiply outside the autograd function: ColossalAI's Gemini gathers a weight only for operators that it can see.
    return unit * weight


class _ToUnitSize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        unit = (wide * scale).to(x.dtype)
        # The product with the weight saves the same tensor.
        ctx.save_for_backward(unit, scale)
        return unit

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        unit, scale = ctx.saved_tensors
        wide = gradient.float()
        # The norm ignores a change along the input's own direction.
        along = (wide * unit).mean(-1, keepdim=True)
        return ((wide - along * unit) * scale).to(unit.dtype), None
