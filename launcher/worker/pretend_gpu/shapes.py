"""Works out the shapes of an operator's results without computing them, once for each signature."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .costs import Cost, cost_of
from .errors import BrokenRule, Unsupported
from .rules import SEQUENCE_TYPES, Call

# A larger result is left hollow.
MOST_FLOATS = 2**16
_MOST_BOOLEANS = 2**22
_MOST_INTEGER_BYTES = 2**28
_META = torch.device("meta")
# These take the lengths of their results from floats.
_SIZED_BY_FLOATS = ("arange", "range", "upsample")
_SAME_TYPES = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "convolution")


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    values: int


class Given(NamedTuple):
    """Stands for a result that is one of the call's own tensors."""

    place: int


class Outline(NamedTuple):
    # This is the result, with a Layout or a Given in place of each tensor.
    result: Any
    is_large: bool
    cost: Cost


_outlines: dict[Any, Outline] = {}


def is_too_large(values: int, dtype: torch.dtype) -> bool:
    if values <= MOST_FLOATS:
        return False
    if dtype is torch.bool:
        return values > _MOST_BOOLEANS
    return dtype.is_floating_point or dtype.is_complex or values * dtype.itemsize > _MOST_INTEGER_BYTES


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.numel())


def _signature(values: Any) -> tuple[Any, ...]:
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if issubclass(kind, SEQUENCE_TYPES):
            parts.append(_signature(value))
        elif issubclass(kind, Tensor):
            parts += (value.shape, value.stride(), value.dtype)
        elif kind is float or kind is torch.Generator:
            parts.append(kind)
        else:
            parts += (kind, value)
    return tuple(parts)


def outline_of(call: Call) -> Outline:
    key: Any = (call.operator, _signature(call.args), torch.get_default_dtype())
    if call.kwargs:
        key += (*call.kwargs, _signature(call.kwargs.values()))
    if call.operator.name.startswith(_SIZED_BY_FLOATS):
        key += (repr([value for value in call.args if not isinstance(value, Tensor)]),)
    outline = _outlines.get(key)
    if outline is None:
        outline = _outlines[key] = _work_out(call)
    return outline


def mapped(function: Callable[[Any], Any], value: Any, kinds: Any = Tensor) -> Any:
    """Apply the function to each value of those kinds, within any lists and tuples."""
    if isinstance(value, kinds):
        return function(value)
    if isinstance(value, list):
        return [mapped(function, inner, kinds) for inner in value]
    if isinstance(value, tuple):
        return tuple(mapped(function, inner, kinds) for inner in value)
    return value


def _work_out(call: Call) -> Outline:
    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)

    kwargs = {name: mapped(on_meta, value) for name, value in call.kwargs.items()}
    if "generator" in kwargs:
        kwargs["generator"] = None
    if "device" in call.operator.argument_names:
        kwargs["device"] = _META
    meta = Call(call.operator, mapped(on_meta, call.args), kwargs)
    _check_types(meta)
    kernel = _KERNELS.get(call.operator.name, call.operator.function)
    try:
        result = kernel(*meta.args, **meta.kwargs)
    except (NotImplementedError, RuntimeError, AssertionError) as error:
        if isinstance(error, NotImplementedError) or "meta" in str(error).lower() or "fake impl" in str(error):
            raise Unsupported(f"the size of the result of {call.operator.function} cannot be worked out") from None
        raise BrokenRule(f"{call.operator.function}: {error}") from None
    places = {id(tensor): place for place, tensor in enumerate(meta.tensors)}
    layouts = []

    def describe(tensor: Tensor) -> Layout | Given:
        if id(tensor) in places:
            return Given(places[id(tensor)])
        layouts.append(layout_of(tensor))
        return layouts[-1]

    described = mapped(describe, result)
    is_large = any(is_too_large(layout.values, layout.dtype) for layout in layouts)
    return Outline(described, is_large, cost_of(meta, result))


def _check_types(call: Call) -> None:
    """Check what the meta kernels leave out."""
    if call.operator.name in _SAME_TYPES and "out_dtype" not in call.operator.argument_names[2:4]:
        types = [tensor.dtype for tensor in call.tensors if tensor.is_floating_point()]
        if len(set(types)) > 1:
            raise BrokenRule(f"{call.operator.name} needs tensors of one dtype, but got {', '.join(map(str, types))}")


def _grouped_mm(left: Tensor, right: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """torch's own meta kernel takes only bf16, and asks the card for its generation."""
    groups: tuple[int, ...] = ()
    if left.dim() == right.dim():
        groups = (len(offs) if left.dim() == 2 else len(left),)
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=out_dtype)


def _gru_cell(input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(hidden), hidden.new_empty(len(hidden), 5 * hidden.shape[1])


def _gru_cell_backward(gradient: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    rows, gates = len(gradient), 3 * gradient.shape[1]
    biases = [gradient.new_empty(gates) if has_bias else None for _ in range(2)]
    return gradient.new_empty(rows, gates), gradient.new_empty(rows, gates), torch.empty_like(gradient), *biases


def _addmm(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    """torch has no meta kernel for the form with both `out` and `out_dtype`."""
    return torch.ops.aten.addmm(*args, **kwargs) if out is None else out


_KERNELS: dict[str, Callable[..., Any]] = {
    "_grouped_mm": _grouped_mm,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "addmm": _addmm,
}
