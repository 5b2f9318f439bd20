"""Decides which tensors hold real values, and makes up the values that a job needs of the others.

Ids, masks and labels are real, since libraries choose shapes and kernels by them. Weights and activations are hollow.
A hollow float is taken to be 1, and a hollow integer to be 0.
"""

from typing import Any

import torch
from torch import Tensor

from . import labels
from .errors import Unsupported
from .ledger import adopt, contents_of
from .places import here, is_for_our_records
from .rules import CPU, Call
from .shapes import MOST_FLOATS, Layout, mapped

# A made-up result up to this size is really written. It may be a loss, a count or an index.
_MOST_MADE_UP_FLOATS = 64
_MOST_MADE_UP_INTEGERS = 2**23

# The keys say what each made-up value is, and where it has steered the job. A dict keeps their order.
MADE_UP: dict[tuple[str, str], None] = {}


def note_made_up(what: str, where: str | None = None) -> None:
    if not is_for_our_records():
        MADE_UP[what, here().line if where is None else where] = None


def is_hollow(tensor: Tensor) -> bool:
    contents = contents_of(tensor.untyped_storage())
    if contents:
        return contents.is_hollow
    # It came from numpy or from a file.
    return tensor.is_floating_point() and tensor.numel() > MOST_FLOATS


def is_made_up(tensor: Tensor) -> bool:
    contents = contents_of(tensor.untyped_storage())
    return contents is not None and contents.is_made_up


def fill_of(tensor: Tensor) -> float:
    contents = contents_of(tensor.untyped_storage())
    return contents.fill if contents else 1


def new_tensor(
    layout: Layout, card: int, fill: float | None = None, values: Tensor | None = None, *, is_hollow: bool = False
) -> Tensor:
    """Return a tensor of made-up values, which is hollow unless it is small."""
    tensor = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=CPU)
    contents = adopt(tensor, card != labels.HOST)
    is_float = layout.dtype.is_floating_point or layout.dtype.is_complex
    contents.is_made_up = True
    contents.fill = int(is_float) if fill is None else fill
    is_index = not is_float and layout.dtype.itemsize > 1
    most = _MOST_MADE_UP_INTEGERS if is_index else _MOST_MADE_UP_FLOATS
    if values is not None:
        tensor.copy_(values)
    elif layout.values > most or (is_hollow and layout.values > _MOST_MADE_UP_FLOATS):
        contents.is_hollow = True
    elif contents.fill:
        tensor.fill_(contents.fill)
    if card != labels.HOST:
        labels.label(tensor, card)
    return tensor


def spoil(tensor: Tensor) -> None:
    """Note that a skipped kernel would have written to the tensor. A small one keeps the values that it has."""
    contents = adopt(tensor, tensor.is_cuda)
    contents.is_made_up = True
    holds_weights = tensor.is_floating_point() or tensor.itemsize == 1
    if holds_weights and tensor.untyped_storage().nbytes() > _MOST_MADE_UP_FLOATS * tensor.itemsize:
        contents.is_hollow = True


def made_up_result(call: Call, layout: Layout, card: int) -> Tensor:
    name = call.operator.name
    if layout.dtype is torch.bool:
        return new_tensor(layout, card, _truth(call))
    if layout.dtype is torch.int64 and layout.values <= _MOST_MADE_UP_INTEGERS and name in ("topk", "sort"):
        return new_tensor(layout, card, values=_dealt_evenly(call, layout))
    return new_tensor(layout, card)


def _truth(call: Call) -> bool:
    """Return the one value of a boolean result, so that a check such as `isfinite(x).all()` passes."""
    if not call.tensors:
        return True
    if not call.operator.is_pointwise:
        return bool(fill_of(call.tensors[0]))

    def one_value(tensor: Tensor) -> Tensor:
        return torch.full((), fill_of(tensor), dtype=tensor.dtype, device=CPU)

    try:
        return bool(call.operator.function(*mapped(one_value, call.args), **call.kwargs))
    except RuntimeError:
        return False


def _dealt_evenly(call: Call, layout: Layout) -> Tensor:
    """Return indices that take turns, as a router with an even load would choose its experts."""
    axis = call.argument("dim", -1)
    choices = call.args[0].shape[axis] if layout.shape else 1
    if call.operator.name == "topk":
        note_made_up("the choices of a top-k, such as a router's, which are dealt out evenly")
    turns = torch.arange(layout.values, device=CPU) % max(1, choices)
    if not layout.shape:
        return turns.view(())
    others = list(layout.shape)
    length = others.pop(axis)
    return turns.view(*others, length).movedim(-1, axis)


def read_hollow(call: Call, card: int) -> Any:
    """Answer an operator whose result, or the size of it, depends on the values of a hollow tensor."""
    name, tensor = call.operator.name, call.args[0]
    if name == "_local_scalar_dense":
        return torch.full((), fill_of(tensor), dtype=tensor.dtype, device=CPU).item()
    if name in ("equal", "allclose"):
        return bool(tensor.shape == call.args[1].shape and tensor.data_ptr() == call.args[1].data_ptr())
    if name == "nonzero":
        count = tensor.numel() if fill_of(tensor) else 0
        return new_tensor(Layout((count, tensor.dim()), (tensor.dim(), 1), torch.int64, count * tensor.dim()), card)
    raise Unsupported(f"the size of the result of {name} depends on values that are not computed")
