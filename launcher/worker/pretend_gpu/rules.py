"""Runs every operator with the CPU's kernel, after holding its tensors to what CUDA and NCCL would insist on."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from . import labels
from .errors import BrokenRule, Unsupported

torch_c: Any = torch._C
CPU = torch.device("cpu")
SEQUENCE_TYPES = (list, tuple)
_FAKE_MODE = torch_c._TorchDispatchModeKey.FAKE
# These take tensors from both sides.
_MAY_MIX = frozenset(
    ("copy_", "_foreach_copy_", "index", "index_put", "index_put_", "_index_put_impl_", "_pack_padded_sequence"),
)
_RESHAPING = ("_unsafe_view", "set_", "unsafe_split", "unsafe_split_with_sizes", "is_set_to", "is_same_size")


def has_kernel(function: Any, key: str) -> bool:
    name = function.name()
    return bool(torch_c._dispatch_has_kernel(name) and torch_c._dispatch_has_kernel_for_dispatch_key(name, key))


class Operator:
    """Holds what is worked out once about one of torch's operators."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.name: str = function.__name__.partition(".")[0]
        self.namespace: str = function.namespace
        arguments = function._schema.arguments
        self.argument_names = [argument.name for argument in arguments]
        self.written = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
        self.is_composite: bool = has_kernel(function, "CompositeImplicitAutograd") and not has_kernel(function, "CUDA")
        self.is_pointwise = torch.Tag.pointwise in function.tags
        self.is_view: bool = function.is_view and not self.is_composite
        # Such an operator reads and writes no values.
        self.only_reshapes: bool = (
            self.is_view
            or torch.Tag.inplace_view in function.tags
            or self.name in (*_RESHAPING, "_has_compatible_shallow_copy_type")
        )


operator_of = functools.cache(Operator)


class Call:
    __slots__ = ("args", "kwargs", "on_gpu", "operator", "tensors")

    def __init__(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.tensors = tensors_in(args)
        if kwargs:
            self.tensors += tensors_in(kwargs.values())
        self.on_gpu: list[Tensor] = []

    def argument(self, name: str, default: Any = None) -> Any:
        place = self.operator.argument_names.index(name)
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def written(self) -> list[Tensor]:
        return tensors_in(map(self.argument, self.operator.written))


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        # `isinstance` would ask Tensor's metaclass about every number, which takes several times as long.
        if issubclass(type(value), Tensor):
            found.append(value)
        elif isinstance(value, SEQUENCE_TYPES):
            found += tensors_in(value)
    return found


def group_of(call: Call) -> Any:
    return dist.ProcessGroup.unbox(call.argument("process_group"))


class CudaRules(TorchDispatchMode):
    def __init__(self, own_card: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.own_card = own_card

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(operator_of(function), args, kwargs or {})
        if types and any(map(is_traceable_wrapper_subclass, call.tensors)):
            # A DTensor unwraps itself, and comes back here with its local part.
            return NotImplemented
        if torch_c._get_dispatch_mode(_FAKE_MODE):
            return function(*args, **call.kwargs)
        # Gemini's parameters would otherwise answer for themselves.
        with torch_c.DisableTorchFunction():
            call.on_gpu = [tensor for tensor in call.tensors if tensor.is_cuda]
            return self.run(call)

    def run(self, call: Call) -> Any:
        name = call.operator.name
        if name == "record_stream":
            if not call.on_gpu:
                raise BrokenRule("record_stream got a CPU tensor")
            return None
        if name == "is_pinned":
            return call.args[0].is_cpu and hasattr(call.args[0].untyped_storage(), "is_page_locked")
        if name == "_pin_memory":
            if call.on_gpu:
                raise BrokenRule("only a CPU tensor can be pinned")
            call = Call(operator_of(torch.ops.aten.clone.default), call.args[:1], {"pin_memory": True})
        if call.operator.namespace == "c10d":
            self._check_message(call)
            return self.communicate(call)
        if call.on_gpu and len(call.on_gpu) < len(call.tensors):
            self._check_devices(call)
        pins = call.kwargs.pop("pin_memory", False)
        result = self.compute(call, self._card_of_results(call))
        if pins:
            result.untyped_storage().is_page_locked = True
        return result

    def takes_host_tensors(self, group: Any) -> bool:
        return CPU in group._device_types

    def communicate(self, call: Call) -> Any:
        return self.on_host(call, self.own_card if call.on_gpu else labels.HOST)

    def compute(self, call: Call, card: int) -> Any:
        return self.on_host(call, card)

    def on_host(self, call: Call, card: int, function: Any = None) -> Any:
        """Run the CPU's kernel with the labels taken off, and label its new results for the card."""
        kwargs = call.kwargs
        if card != labels.HOST and kwargs.get("device"):
            kwargs = kwargs | {"device": CPU}
        for tensor in call.on_gpu:
            labels.label(tensor, labels.HOST)
        try:
            result = (function or call.operator.function)(*call.args, **kwargs)
        finally:
            for tensor in call.on_gpu:
                labels.label(tensor, self.own_card)
        if card != labels.HOST:
            for tensor in self.new_results(call, result):
                labels.label(tensor, card)
        return result

    @staticmethod
    def new_results(call: Call, result: Any) -> list[Tensor]:
        results = [result] if isinstance(result, Tensor) else tensors_in((result,))
        if call.operator.written or call.operator.namespace == "c10d":
            given = {tensor._cdata for tensor in call.tensors}
            results = [tensor for tensor in results if tensor._cdata not in given]
        for tensor in results:
            if tensor.layout is not torch.strided:
                raise Unsupported(f"{call.operator.name} makes a sparse tensor")
        return [tensor for tensor in results if not tensor.is_meta]

    def _check_message(self, call: Call) -> None:
        has_host_tensors = len(call.on_gpu) < len(call.tensors) and call.operator.name != "barrier"
        if has_host_tensors and not self.takes_host_tensors(group_of(call)):
            raise BrokenRule(f"{call.operator.function} got a CPU tensor in an NCCL group")

    def _check_devices(self, call: Call) -> None:
        operator = call.operator
        if operator.name in _MAY_MIX or operator.only_reshapes or operator.namespace != "aten":
            return
        if "_attention" in operator.name or any(tensor.is_meta for tensor in call.tensors):
            return
        # A kernel takes a single number from the host as an argument, but cannot write to it. Fused ones take none.
        takes_numbers = "fused" not in operator.name
        writes_to_host = operator.written and call.tensors[0].is_cpu
        if writes_to_host or any(tensor.is_cpu and (tensor.dim() or not takes_numbers) for tensor in call.tensors):
            places = ", ".join(f"{tuple(tensor.shape)} on {tensor.device}" for tensor in call.tensors[:6])
            raise BrokenRule(f"{operator.function} got tensors on different devices: {places}")

    def _card_of_results(self, call: Call) -> int:
        asked = call.kwargs.get("device")
        if asked is None:
            return self.own_card if call.on_gpu else labels.HOST
        if asked.type != "cuda":
            return labels.HOST
        card: int = labels.current_card() if asked.index is None else asked.index
        if card != self.own_card:
            self.object_to_card(card)
        return card

    def object_to_card(self, card: int) -> None:
        raise BrokenRule(f"the rank of cuda:{self.own_card} made a tensor on cuda:{card}")

    def start(self) -> None:
        """Apply the rules to this thread from now on."""
        # The rules hold for one thread, so the backward pass has to stay on it.
        torch.autograd.set_multithreading_enabled(False)
        self.__enter__()  # type: ignore[no-untyped-call]
