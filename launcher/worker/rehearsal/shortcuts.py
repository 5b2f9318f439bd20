"""Skips slow work in libraries that has no bearing on a job's memory."""

from typing import Any, NoReturn

from torch import Tensor

from ..pretend_gpu import labels
from ..pretend_gpu.cuda import always, torch_c
from ..pretend_gpu.errors import Unsupported


def adapt_deepspeed_ranges(module: Any, _: Any) -> None:
    module.enable_nvtx = False


def adapt_deepspeed_engine(module: Any, _: Any) -> None:
    """Leave DeepCompile unimported, and spare the optimizer's weights a check that takes quadratic time."""
    check = module.DeepSpeedEngine._check_for_duplicates

    def check_if_any(engine: Any, optimizer: Any) -> None:
        weights = [id(weight) for group in optimizer.param_groups for weight in group["params"]]
        if len(set(weights)) < len(weights):
            check(engine, optimizer)

    def refuse(*_: Any) -> NoReturn:
        raise Unsupported("DeepCompile moves the weights by itself, in compiled code")

    module.DeepSpeedEngine._check_for_duplicates = check_if_any
    module.DeepSpeedEngine.get_deepspeed_compile_backend = refuse
    module.is_deepcompile_supported = always(False)


def adapt_deepspeed_collectives(module: Any, _: Any) -> None:
    reduce = module.reduce_scatter_coalesced

    def reduce_quickly(tensors: list[Tensor], *given: Any, **named: Any) -> Any:
        return reduce([tensor.as_subclass(_Gradient) for tensor in tensors], *given, **named)

    module.reduce_scatter_coalesced = reduce_quickly


class _Gradient(Tensor):
    """Is cut into a slice for each rank without the dispatch mode, which would take three times as long."""

    __torch_function__ = torch_c._disabled_torch_function_impl

    def view(self, *shape: Any) -> Any:
        return super().view(*shape).as_subclass(_Gradient)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        card = self.get_device()
        with torch_c._DisableTorchDispatch():
            labels.label(self, labels.HOST)
            part = super().__getitem__(index)
            labels.label(self, card)
        labels.label(part, card)
        return part


def adapt_sharding_propagation(module: Any, _: Any) -> None:
    """Look for strided shards once in each call of a foreach operator, and not once for each of its tensors."""
    propagate = getattr(module, "_propagate_use_strided_shard_flag", None)
    if propagate is None:
        return
    last_schema, has_strided = None, False

    def propagate_if_any(strategy: Any, schema: Any) -> None:
        nonlocal last_schema, has_strided
        if schema is not last_schema:
            placements = (placement for spec in schema.args_spec for placement in spec.placements)
            last_schema, has_strided = schema, any(isinstance(one, module._StridedShard) for one in placements)
        if has_strided:
            propagate(strategy, schema)

    module._propagate_use_strided_shard_flag = propagate_if_any
