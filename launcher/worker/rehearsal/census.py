"""Counts a model's parameters however they are sharded or packed, and labels the memory that holds its state."""

import gc
import math
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..pretend_gpu.ledger import contents_of

# The garbage collector does not list what was there when it was frozen, as the first module with a weight was.
UNLISTED_MODULES: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class Census(NamedTuple):
    parameters: int
    trainable_parameters: int
    # These are the bytes of whole, unsharded tensors.
    weight_bytes: int
    trainable_bytes: int


def _running_modules() -> list[nn.Module]:
    """Return the modules whose `forward` is at work, from the innermost to the outermost."""
    frame: FrameType | None = sys._getframe()
    modules = []
    while frame:
        is_call = frame.f_code.co_name in ("forward", "_call_impl")
        if is_call and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            modules.append(owner)
        frame = frame.f_back
    return modules


def is_evaluating() -> bool:
    modules = _running_modules()
    return bool(modules) and not any(module.training for module in modules)


def of_running_model() -> Census | None:
    """Return the census of the outermost module at work, if it is being trained."""
    modules = _running_modules()
    census = of_model(modules[-1]) if modules else None
    return census if census and census.trainable_parameters else None


def of_model(model: nn.Module) -> Census:
    weights = {key: rest for key, *rest in _weights(model)}.values()
    return Census(
        sum(count for count, _, _ in weights),
        sum(count for count, _, trains in weights if trains),
        sum(size for _, size, _ in weights),
        sum(size for _, size, trains in weights if trains),
    )


def _weights(model: nn.Module) -> Iterator[tuple[Any, int, int, bool]]:
    """Yield each weight's identity, its number of values, its bytes, and whether it is trained."""
    module: Any
    flattened = set()
    for module in model.modules():
        # FSDP 1 keeps many weights in one flat one.
        flat = getattr(vars(module).get("_handle"), "flat_param", None)
        if flat is not None:
            flattened |= {
                (id(info.module), info.param_name) for info in (*flat._param_infos, *flat._shared_param_infos)
            }
            trained = [weight.requires_grad for weight in flat._params or [flat] * len(flat._numels)]
            for (name, owner, _), count, trains in zip(flat._param_infos, flat._numels, trained, strict=True):
                yield (id(owner), name), _unpacked(owner, name, count), count * flat.itemsize, trains
        for name, weight in module._parameters.items():
            if weight is not None and name != "_flat_param" and (id(module), name) not in flattened:
                count = math.prod(getattr(weight, "ds_shape", weight.shape))
                yield id(weight), _unpacked(module, name, count), count * weight.itemsize, weight.requires_grad


def _unpacked(module: Any, name: str, count: int) -> int:
    if name in ("weight", "qweight", "weight_packed") and hasattr(module, "in_features"):
        return max(count, int(module.in_features * module.out_features))
    return count


def _label(tensor: Any, part: str) -> None:
    if not isinstance(tensor, Tensor):
        return
    tensor = getattr(tensor, "_local_tensor", tensor)
    if (contents := contents_of(tensor.untyped_storage())) and not contents.part:
        contents.count_as(part)


def label_weights() -> None:
    """Label the weights of every model, a frozen one's too."""
    with torch._C.DisableTorchFunction():
        objects = gc.get_objects()
        for item in objects:
            kind = type(item)
            if kind.__name__ == "DeepSpeedZeroOptimizer_Stage3":
                _label(getattr(item, "grad_partitions_flat_buffer", None), "gradients")
            elif kind.__name__ == "BF16_Optimizer":
                for flat in item.fp32_groups_gradients_flat:
                    _label(flat, "gradients")
            elif kind.__name__ == "FSDPParam":
                _label(item.sharded_param, "parameters")
                for gathered in item.all_gather_outputs:
                    _label(gathered, "gathered")
            elif kind.__name__ == "FlatParamHandle":
                _label(getattr(item.flat_param, "_local_shard", None), "parameters")
                for name in ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard"):
                    _label(getattr(item.flat_param, name, None), "gathered")
            elif kind.__name__ == "QuantState":
                _label(item.absmax, "parameters")
        for item in (*objects, *(weight for module in UNLISTED_MODULES for weight in module.parameters())):
            if issubclass(type(item), nn.Parameter):
                _label(getattr(item, "ds_tensor", item), "parameters")
                _label(item.grad if item.is_leaf else None, "gradients")


def label_state(optimizer: Any) -> None:
    with torch._C.DisableTorchFunction():
        for state in optimizer.state.values():
            for value in state.values() if isinstance(state, dict) else ():
                _label(value, "optimizer")
        # A weight that no model holds is a master copy.
        for weight in (*optimizer.state, *(weight for group in optimizer.param_groups for weight in group["params"])):
            _label(weight, "optimizer")
