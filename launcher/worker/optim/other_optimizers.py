"""Reads and writes the state of an optimizer that a DeepSpeed config names.

That state is tensors shaped like the weights, and a few numbers.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from launcher.worker.slabs import Slab


def read_state(optimizer: Optimizer, slab: Slab) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, numbers = {}, {}
    for key, value in optimizer.state.get(slab.owner, {}).items():
        if isinstance(value, Tensor) and value.dim():
            tensors[key] = value
        elif isinstance(value, Tensor | int | float):
            numbers[key] = {"value": float(value), "is_tensor": isinstance(value, Tensor)}
    return tensors, numbers


def write_state(optimizer: Optimizer, slab: Slab, tensors: dict[str, Tensor], numbers: dict[str, Any]) -> None:
    settings = optimizer.param_groups[0]
    # torch counts steps on the host, unless a kernel has to read them.
    counts_on_device = settings.get("fused") or settings.get("capturable") or isinstance(optimizer, torch.optim.ASGD)
    device = slab.values.device if counts_on_device else "cpu"
    state: dict[str, Any] = dict(tensors)
    for key, number in numbers.items():
        state[key] = torch.tensor(number["value"], device=device) if number["is_tensor"] else int(number["value"])
    optimizer.state[slab.owner] = state
