"""Clips gradients and scales the fp16 loss where a framework leaves that to us. Neither waits for a GPU."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.layout import Layout
from launcher.worker.ranks import Ranks


def clip_gradients(
    gradients: Mapping[str, Tensor], ranks: Ranks, layout: Layout, scale: Tensor | float = 1.0
) -> Tensor:
    """Unscale and clip in place, and return the whole model's norm. `layout`'s replicas hold the same values."""
    by_copies: dict[int, list[Tensor]] = {}
    for name, gradient in gradients.items():
        if ranks.is_original(name) and gradient.numel():
            copies = layout.replica_axis(of_experts=ranks.job.model_spec.is_of_experts(name)).size
            by_copies.setdefault(copies, []).append(gradient)
    squares = torch.zeros((), device=ranks.device)
    for copies, counted in by_copies.items():
        squares += torch.stack(torch._foreach_norm(counted)).square().sum().to(ranks.device) / copies
    dist.all_reduce(squares)
    norm = squares.sqrt() / scale
    factor = (ranks.job.clip / (norm + 1e-6)).clamp(max=1.0) if ranks.job.clip else torch.ones_like(norm)
    tensors = list(gradients.values())
    torch._foreach_mul_(tensors, (factor / scale).to(tensors[0].device))
    return norm


def scaling_backward(loss: Tensor, factor: Tensor | float) -> Tensor:
    """Return the same loss, with its gradients to be multiplied by `factor`."""
    if loss.requires_grad:
        loss.register_hook(lambda gradient: gradient * factor)
    return loss


class LossScaler:
    """Halves the scale after an overflow, and doubles it after a window of steps without one."""

    def __init__(self, config: Mapping[str, Any], device: torch.device) -> None:
        self.window: int = config["growth_interval"]
        self.scale = torch.tensor(float(config["initial_scale"]), device=device)
        self.steady_steps = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, overflowed: Tensor) -> None:
        self.steady_steps = (self.steady_steps + 1) * ~overflowed
        grown = torch.where(self.steady_steps % self.window == 0, self.scale * 2, self.scale)
        self.scale = torch.where(overflowed, (self.scale / 2).clamp(min=1.0), grown)
