"""Runs every operator with the CPU's kernel, after holding its tensors to what CUDA and NCCL would insist on."""

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from tests.support.pretend_gpu import labels, waits

# These take tensors from both sides.
_MAY_MIX = ("copy_", "_foreach_copy_", "index", "index_put_", "_has_compatible_shallow_copy_type")
# Waiting for one of these at once would stop a pipeline, whose two ends each begin with a send.
_POINT_TO_POINT = ("send", "recv_")


class BrokenRule(RuntimeError):
    pass


def _tensors_in(structure):
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, torch.Tensor)]


def _script_objects_in(structure):
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, torch.ScriptObject)]


def _name_of(operator):
    return operator.__name__.partition(".")[0]


class CudaRules(TorchDispatchMode):
    def __init__(self, own_card, gloo_groups):
        """Any process group whose name is not among `gloo_groups` counts as NCCL's."""
        super().__init__()
        self._own_card, self._gloo_groups = own_card, gloo_groups
        self._pinned = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = _tensors_in((args, kwargs))
        if any(map(is_traceable_wrapper_subclass, tensors)):
            # A DTensor unwraps itself, and comes back here with its local part.
            return NotImplemented
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operator(*args, **kwargs)
        # Gemini's parameters would otherwise answer for themselves.
        with torch._C.DisableTorchFunction():
            if special := getattr(self, f"_do_{_name_of(operator).lstrip('_')}", None):
                return special(*args)
            if waits.would_wait(_name_of(operator), args, kwargs):
                waits.note()
            if operator.namespace == "c10d":
                self._check_message(operator, args, tensors)
            else:
                self._check_devices(operator, tensors)
            return self._compute(operator, args, kwargs, tensors)

    def _do_record_stream(self, tensor, stream):
        if not tensor.is_cuda:
            raise BrokenRule("record_stream got a CPU tensor")

    def _do_is_pinned(self, tensor, device=None):
        return tensor.is_cpu and tensor.untyped_storage().data_ptr() in self._pinned

    def _do_pin_memory(self, tensor, device=None):
        if not tensor.is_cpu:
            raise BrokenRule("only a CPU tensor can be pinned")
        copy = tensor.clone()
        self._pinned.add(copy.untyped_storage().data_ptr())
        return copy

    def _check_message(self, operator, args, tensors):
        group = dist.ProcessGroup.unbox(_script_objects_in(args)[0])
        is_nccl = group.group_name not in self._gloo_groups
        if is_nccl and _name_of(operator) != "barrier" and any(tensor.is_cpu for tensor in tensors):
            raise BrokenRule(f"{operator} got a CPU tensor in an NCCL group")

    def _check_devices(self, operator, tensors):
        if _name_of(operator) in _MAY_MIX or not any(tensor.is_cuda for tensor in tensors):
            return
        # A kernel takes a single number from the host as an argument, but cannot write to it. Fused ones take none.
        takes_numbers = "fused" not in _name_of(operator)
        writes_to_host = operator._schema.is_mutable and tensors[0].is_cpu
        if writes_to_host or any(tensor.is_cpu and (tensor.dim() or not takes_numbers) for tensor in tensors):
            places = ", ".join(f"{tuple(tensor.shape)} on {tensor.device}" for tensor in tensors[:6])
            raise BrokenRule(f"{operator} got tensors on different devices: {places}")

    def _card_of_results(self, kwargs, on_gpu):
        asked = kwargs.get("device")
        if asked is None:
            return self._own_card if on_gpu else labels.HOST
        if asked.type != "cuda":
            return labels.HOST
        card = labels.current_card() if asked.index is None else asked.index
        if card != self._own_card:
            raise BrokenRule(f"the rank of cuda:{self._own_card} made a tensor on cuda:{card}")
        return card

    def _compute(self, operator, args, kwargs, tensors):
        on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
        card = self._card_of_results(kwargs, on_gpu)
        if card != labels.HOST and kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        pins = kwargs.pop("pin_memory", False)
        with labels.on_host(on_gpu):
            result = operator(*args, **kwargs)
            # Gloo's threads must be done before the labels go back on.
            if operator.namespace == "c10d" and _name_of(operator) not in _POINT_TO_POINT:
                for work in _script_objects_in(result):
                    dist.Work.unbox(work).wait()
            given = {tensor._cdata for tensor in tensors}
            for tensor in _tensors_in(result):
                if tensor.is_cpu and tensor._cdata not in given:
                    self._adopt(tensor, card, pins, is_unset="empty" in _name_of(operator))
        return result

    def _adopt(self, tensor, card, pins, is_unset):
        if pins:
            self._pinned.add(tensor.untyped_storage().data_ptr())
        if card != labels.HOST:
            # Fresh pages of the host are zeros, which would hide the use of memory that was never written.
            if is_unset and tensor.is_floating_point():
                tensor.fill_(torch.nan)
            labels.label(tensor, card)
