"""Stands in for the parts of a sharded save in which each rank would have to tell the others what it holds."""

import functools
from typing import Any

from torch import Tensor
from torch.futures import Future

from ..pretend_gpu.ledger import LEDGER
from ..pretend_gpu.values import note_made_up


def adapt_planner(module: Any, _: Any) -> None:
    """Skip the check that the ranks' shards cover each tensor. torch has returned both a bool and a list of errors."""
    returns_errors = "list" in str(module._validate_global_plan.__annotations__["return"])
    module._validate_global_plan = lambda *_, **__: [] if returns_errors else True


def adapt_files(module: Any, _: Any) -> None:
    def read_nothing(*_: Any) -> Any:
        done: Any = Future()
        done.set_result(None)
        return done

    module.FileSystemReader.read_data = read_nothing
    # The overlapping way to copy to the host needs CUDA's own streams.
    module._OverlappingCpuLoader = lambda resolve, *_, **__: module._SerialCpuLoader(resolve)


def adapt_optimizer_state(module: Any, _: Any) -> None:
    gather = module._optim_state_dict

    @functools.wraps(gather)
    def count_gathering(*, model: Any, optim: Any, **named: Any) -> Any:
        if not named["use_orig_params"]:
            return gather(model=model, optim=optim, **named)
        note_made_up("the memory in which FSDP 1 gathers the optimizer's state, one unit at a time", "")
        states = (state.values() for state in optim.state.values())
        kinds = max(
            (sum(isinstance(value, Tensor) and value.dim() > 0 for value in state) for state in states), default=0
        )
        handles = filter(None, (vars(unit).get("_handle") for unit in model.modules()))
        flats = [handle.flat_param for handle in handles if handle.flat_param.requires_grad]
        sizes = [kinds * flat._unpadded_unsharded_size.numel() * flat.itemsize for flat in flats]
        if named.get("cpu_offload", True) or named["shard_state"]:
            LEDGER.pass_through(max(sizes, default=0))
        else:
            LEDGER.pass_through(sum(sizes))
        if not named["shard_state"]:
            LEDGER.change_host(sum(sizes))
            LEDGER.change_host(-sum(sizes))
        return {"state": {}, "param_groups": []}

    module._optim_state_dict = count_gathering
