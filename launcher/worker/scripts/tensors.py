"""Inspects a script's model and optimizers."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

_PRECISIONS = {"torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float32": "fp32", "torch.float64": "fp64"}


def describe_model(model: Any) -> dict[str, Any]:
    """Return the model's parameter counts, and the precision of its largest weight."""
    sizes = [(_size(weight), weight) for weight in model.parameters()]
    return {
        "parameters": sum(size for size, _ in sizes),
        "trained_parameters": sum(size for size, weight in sizes if weight.requires_grad),
        "precision": _PRECISIONS.get(str(max(sizes, key=lambda pair: pair[0])[1].dtype), "quantized"),
    }


def _size(weight: Any) -> int:
    # ZeRO 3 leaves a parameter empty, and notes its size.
    return int(getattr(weight, "ds_numel", weight.numel()))


def plain_tensors(values: Iterable[Any]) -> Iterator[Any]:
    """Yield this rank's part of each tensor that holds ordinary floating-point numbers."""
    torch = sys.modules["torch"]
    for value in values:
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            tensor = getattr(value, "_local_tensor", value).detach()
            is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
            if is_plain and str(tensor.dtype) in _PRECISIONS and tensor.numel():
                yield tensor


def innermost(optimizer: Any) -> Any:
    """Return torch's optimizer from inside the wrappers of accelerate and DeepSpeed."""
    while (inner := vars(optimizer).get("optimizer")) is not None:
        optimizer = inner
    return optimizer


def is_finite(optimizers: Iterable[Any], model: Any = None) -> bool:
    """Return whether this rank's trained weights and optimizer state are all finite."""
    values = []
    if model is not None:
        values = [weight for weight in model.parameters() if weight.requires_grad]
    for optimizer in map(innermost, optimizers):
        values += [weight for group in optimizer.param_groups for weight in group["params"]]
        for weight, state in getattr(optimizer, "state", {}).items():
            values.append(weight)
            if isinstance(state, dict):
                values.extend(state.values())
    by_device: dict[Any, list[Any]] = {}
    for tensor in plain_tensors({id(value): value for value in values}.values()):
        by_device.setdefault(tensor.device, []).append(tensor)
    return all(map(_are_finite, by_device.values()))


def _are_finite(tensors: list[Any]) -> bool:
    torch = sys.modules["torch"]
    # A sum is the fastest pass that keeps a NaN or an infinity. But it can also overflow by itself.
    are_finite = torch.stack([tensor.sum().double() for tensor in tensors]).isfinite().tolist()
    doubtful = (tensor for tensor, is_sum_finite in zip(tensors, are_finite, strict=True) if not is_sum_finite)
    return all(torch.stack(tensor.aminmax()).isfinite().all() for tensor in doubtful)
