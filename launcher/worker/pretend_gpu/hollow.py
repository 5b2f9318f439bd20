"""Runs a job at full size, by skipping every operator that reads a hollow tensor or would make a large one."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import labels, world
from .costs import WORK, Cost
from .errors import BrokenRule, Unsupported
from .ledger import LEDGER, adopt, is_in_backward
from .rules import CPU, Call, CudaRules, has_kernel, operator_of, torch_c
from .shapes import Given, Layout, Outline, mapped, outline_of
from .values import is_hollow, is_made_up, made_up_result, note_made_up, read_hollow, spoil

aten = torch.ops.aten
_KEYS = torch_c.DispatchKey
# Below autograd, this is a shallow copy, which has the label of its argument.
_DETACH = aten.detach.default
# The kernels of these libraries allocate through torch and launch through a handle that is stubbed, so they can run.
_KERNEL_KEYS = {"bitsandbytes": _KEYS.CUDA, "_c10d_functional": _KEYS.CompositeExplicitAutograd}
_READS_A_NUMBER = ("_local_scalar_dense", "equal", "allclose")
_BY_VALUE = frozenset(
    (*_READS_A_NUMBER, "nonzero", "_unique2", "unique_consecutive", "unique_dim", "bincount", "repeat_interleave"),
)
_BY_MASK = ("index", "masked_select")
_CHANGED_IN_PLACE = ("copy_", "index_put_", "_index_put_impl_", "split_with_sizes_copy", "_chunk_cat")
_UNSET = ("empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "zeros", "zeros_like", "new_zeros")
_ONLY_ON_GPUS = ("not implemented for", "not supported on CPU", "only supported on CUDA")


class HollowGpu(CudaRules):
    def __init__(self, own_card: int, workspace_bytes: int) -> None:
        super().__init__(own_card)
        # This is called before each matrix product or embedding outside the backward pass.
        self.on_forward: Callable[[], None] = lambda: None
        self._workspace_bytes = workspace_bytes
        self._workspaces: dict[tuple[int, bool], Any] = {}
        # A tensor has its label off while a kernel works on it, which no other thread may see.
        self._lock = threading.RLock()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types or kwargs or not operator_of(function).is_view or type(args[0]) is not Tensor or not args[0].is_cuda:
            return super().__torch_dispatch__(function, types, args, kwargs)
        # Most of a sharded job's operators are views, which need none of the checks.
        with self._lock:
            if function is _DETACH:
                return args[0].data
            base = args[0]._cdata
            labels.label_tensor(base, labels.HOST)
            try:
                result = function._op(*args)
            finally:
                labels.label_tensor(base, self.own_card)
            for view in (result,) if type(result) is Tensor else result:
                labels.label_tensor(view._cdata, self.own_card)
        return result

    def run(self, call: Call) -> Any:
        operator = call.operator
        with self._lock:
            if operator.only_reshapes:
                return self._reshape(call)
            if operator.name == "scaled_dot_product_attention" and call.on_gpu:
                return self._step_into(call, _KEYS.AutogradCUDA)
            # Under `inference_mode`, composite operators arrive whole.
            if operator.is_composite:
                return self._step_into(call, _KEYS.CompositeImplicitAutograd)
            if operator.namespace in _KERNEL_KEYS and (call.on_gpu or operator.namespace == "_c10d_functional"):
                return self._step_into(call, _KERNEL_KEYS[operator.namespace])
            return super().run(call)

    def _step_into(self, call: Call, key: Any) -> Any:
        function = call.operator.function
        if not has_kernel(function, key.name):
            key = _KEYS.CompositeExplicitAutograd
        with self:
            return function._op_dk(key, *call.args, **call.kwargs)

    def _reshape(self, call: Call) -> Any:
        if not call.on_gpu:
            result = call.operator.function(*call.args, **call.kwargs)
        elif call.operator.name == "_has_compatible_shallow_copy_type":
            return call.operator.function(*call.args)
        else:
            if call.operator.name == "set_" and any(isinstance(part, torch.UntypedStorage) for part in call.args):
                labels.label_storage(call.args[1], labels.HOST)
            result = self.on_host(call, self.own_card)
        if call.operator.name in ("resize_", "resize_as_", "set_") and not result.is_meta:
            was_hollow = is_hollow(result)
            contents = adopt(result, result.is_cuda)
            contents.resize(result.untyped_storage().nbytes(), result.is_cuda)
            contents.is_hollow = was_hollow
        return result

    def object_to_card(self, card: int) -> None:
        if card >= torch.cuda.device_count():
            raise BrokenRule(f"CUDA error: invalid device ordinal. The script uses cuda:{card}, which the job lacks.")
        raise Unsupported(f"one process uses several GPUs, as with `device_map='auto'` or DataParallel: cuda:{card}")

    def communicate(self, call: Call) -> Any:
        return world.communicate(call, lambda function: self.on_host(call, labels.HOST, function))

    def compute(self, call: Call, card: int) -> Any:
        operator, asked = call.operator, call.kwargs.get("device")
        name = operator.name
        is_meta = asked.type == "meta" if asked else any(tensor.is_meta for tensor in call.tensors)
        if is_meta or operator.namespace == "profiler":
            return self._on_meta(call)
        reads_values = not (name.endswith("_like") or name.startswith("new_"))
        has_hollow = reads_values and any(map(is_hollow, call.tensors))
        if name in _BY_VALUE:
            return self._by_value(call, card, has_hollow)
        if name in _BY_MASK and _masks_of(call):
            if not has_hollow:
                return self._by_value(call, card, has_hollow)
            call = self._without_masks(call)
        if has_hollow and (name in _CHANGED_IN_PLACE or _is_fused_update(name)) and operator.written:
            return self._skip_in_place(call)
        try:
            outline = outline_of(call)
        except (Unsupported, BrokenRule):
            # The real kernel has the last word, where it can run.
            if has_hollow or operator.namespace != "aten":
                raise
            return self._really(call, card, reads_values)
        self._check_indices(call)
        self._account(call, outline.cost, card)
        if has_hollow or outline.cost.flops or outline.is_large:
            return self._skip(call, outline, card)
        if name in _UNSET:
            return self._zeros(outline.result, card)
        try:
            return self._really(call, card, reads_values)
        except (RuntimeError, IndexError) as error:
            lacks_kernel = isinstance(error, NotImplementedError) or any(text in str(error) for text in _ONLY_ON_GPUS)
            if (lacks_kernel and card != labels.HOST) or any(map(is_made_up, call.tensors)):
                return self._skip(call, outline, card)
            raise

    def _on_meta(self, call: Call) -> Any:
        if call.operator.name == "normal_":
            # Its meta kernel is written in Python, and is most of the time that building a model takes.
            return call.args[0]
        return self.on_host(call, labels.HOST)

    def _really(self, call: Call, card: int, reads_values: bool = True) -> Any:
        has_made_up = reads_values and any(map(is_made_up, call.tensors))
        result = self.on_host(call, card, _histogram if call.operator.name == "histc" else None)
        for tensor in self.new_results(call, result):
            adopt(tensor, card != labels.HOST).is_made_up = has_made_up
        for tensor in call.written() if has_made_up else ():
            adopt(tensor, tensor.is_cuda).is_made_up = True
        return result

    def _zeros(self, layout: Layout, card: int) -> Tensor:
        """Return zeros without writing them. The allocator's fresh pages are zeros, and cost nothing until then."""
        tensor = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=CPU)
        adopt(tensor, card != labels.HOST)
        labels.label(tensor, card)
        return tensor

    def _skip(self, call: Call, outline: Outline, card: int) -> Any:
        def make(part: Layout | Given) -> Tensor:
            if isinstance(part, Given):
                return call.tensors[part.place]
            return made_up_result(call, part, card)

        result = mapped(make, outline.result, (Layout, Given))
        if outline.cost.scratch_bytes and card != labels.HOST:
            LEDGER.pass_through(outline.cost.scratch_bytes)
        if call.operator.written:
            for tensor in call.written():
                spoil(tensor)
        if call.operator.name == "normal_":
            # `trunc_normal_` draws again until no value is out of bounds.
            adopt(result, result.is_cuda).fill = call.argument("mean", 0)
        return result

    def _skip_in_place(self, call: Call) -> Any:
        """Skip an operator that makes no tensor. Its meta kernel would be slow, or need values."""
        if call.operator.name == "copy_":
            _check_fit(call.args[1], call.args[0])
        written = call.written()
        for tensor in written:
            spoil(tensor)
        moved = sum(tensor.nbytes for tensor in (*call.tensors, *written))
        if call.operator.name == "copy_":
            moved = 2 * call.args[0].nbytes
        self._account(
            call, Cost({"traffic_bytes": moved}), self.own_card if written and written[0].is_cuda else labels.HOST
        )
        return written[0] if call.operator.function._schema.returns else None

    def _by_value(self, call: Call, card: int, has_hollow: bool) -> Any:
        if has_hollow or any(map(is_made_up, call.tensors)):
            is_number = call.operator.name in _READS_A_NUMBER
            note_made_up("a number that was read from a tensor" if is_number else "a size that depends on values")
        if has_hollow:
            return read_hollow(call, card)
        return self._really(call, card)

    def _without_masks(self, call: Call) -> Call:
        """Return the same selection by indices. A mask is usually known even if what it selects from is not."""
        source = call.args[0]
        indices: list[Any] = []
        for index in call.args[1] if call.operator.name == "index" else call.args[1:]:
            if index is None or index.dtype is not torch.bool:
                indices.append(index)
                continue
            counting = Call(operator_of(aten.count_nonzero.default), (index,), {})
            counting.on_gpu = [index] if index.is_cuda else []
            if is_hollow(index) or is_made_up(index):
                # The largest selection is the safe guess.
                note_made_up("a mask, which is taken to select everything")
                count = index.numel()
            else:
                count = int(self.on_host(counting, labels.HOST))
            if call.operator.name == "masked_select":
                count *= source.numel() // max(1, index.numel())
                index = source
            indices += [torch.empty(count, dtype=torch.int64, device=CPU)] * index.dim()
        selection = Call(operator_of(aten.index.Tensor), (source, indices), {})
        selection.on_gpu = [tensor for tensor in selection.tensors if tensor.is_cuda]
        return selection

    def _check_indices(self, call: Call) -> None:
        """Check the ids and labels on which a GPU would fail with a device-side assert."""
        name = call.operator.name
        if name == "embedding":
            ids, count, ignored, what = call.args[1], len(call.args[0]), None, "rows of an embedding"
        elif name == "nll_loss_forward":
            ids, count, ignored, what = call.args[1], call.args[0].shape[-1], call.args[4], "classes of a loss"
        else:
            return
        if is_hollow(ids) or is_made_up(ids):
            return

        def wrong_ids(*_: Any, **__: Any) -> Any:
            wrong = ids[(ids < 0) | (ids >= count)]
            return (wrong if ignored is None else wrong[wrong != ignored])[:1].tolist()

        if wrong := self.on_host(call, labels.HOST, wrong_ids):
            raise BrokenRule(f"{wrong[0]:,} is out of range for the {count:,} {what}, which count from 0")

    def _account(self, call: Call, cost: Cost, card: int) -> None:
        is_backward = is_in_backward()
        if (cost.flops or call.operator.name == "embedding") and not is_backward:
            self.on_forward()
        moved = cost.work.get("traffic_bytes", 0)
        if card == labels.HOST and not call.on_gpu:
            if LEDGER.stage == "optimizer":
                WORK["host_bytes"] += int(moved)
            return
        if call.operator.name in ("_to_copy", "copy_") and len(call.on_gpu) + (card != labels.HOST) < 1 + len(
            call.tensors
        ):
            WORK["host_link_bytes"] += int(moved // 2)
            return
        WORK["kernels"] += 1
        for kind, amount in cost.work.items():
            WORK[kind] += amount  # type: ignore[assignment]
        if not cost.flops:
            return
        # Gradients are on in the backward pass only while activations are recomputed.
        if not (is_backward and torch.is_grad_enabled()):
            WORK["model_flops"] += int(cost.flops)
        # cuBLAS keeps a workspace for each stream and thread, and the backward pass has a thread of its own.
        owner = (labels.current_stream(), is_backward)
        if owner not in self._workspaces:
            self._workspaces[owner] = LEDGER.allocate(self._workspace_bytes, "workspaces")


def _check_fit(source: Tensor, target: Tensor) -> None:
    if not all(size in (1, room) for size, room in zip(source.shape[::-1], target.shape[::-1], strict=False)):
        raise BrokenRule(f"copy_ cannot fit {tuple(source.shape)} into {tuple(target.shape)}")


def _is_fused_update(name: str) -> bool:
    return name.startswith(("_foreach_", "_fused_", "_amp_foreach_")) and name.endswith("_")


def _masks_of(call: Call) -> bool:
    return any(tensor.dtype is torch.bool for tensor in call.tensors[1:])


def _histogram(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Count as a GPU does, which also takes integers."""
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)
