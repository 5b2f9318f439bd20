"""Casts tensors explicitly where autocast does not apply.

DeepSpeed's `torch_autocast` reaches neither a backward pass that we wrote nor a product that writes in place.
"""

import torch
from torch import Tensor


def as_autocast(tensor: Tensor) -> Tensor:
    """Cast the tensor to the type that autocast would give it for a matrix product."""
    device = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor
