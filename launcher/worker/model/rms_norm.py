"""RMSNorm that computes in fp32 and saves only its input. On a CPU, torch's own also saves fp32 copies."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.device.type == "cuda":
        return functional.rms_norm(x, weight.shape, weight, eps)
    normed: Tensor = _RmsNorm.apply(x, weight, eps)
    return normed


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, scale)
        return (wide * scale * weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        unit = x * scale
        for_weight = (gradient * unit).flatten(0, -2).sum(0)
        for_unit = gradient.float() * weight
        # The norm ignores a change along the input's own direction.
        along = (for_unit * unit).mean(-1, keepdim=True)
        for_x = (for_unit - along * unit) * scale
        return for_x.to(x.dtype), for_weight.to(weight.dtype), None
