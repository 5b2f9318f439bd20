"""Tells DeepSpeed which parameters are experts, so that it reduces and shards them over their own ranks."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups
from torch import nn

from launcher.worker.ranks import Ranks


class _Mark(MoE):  # type: ignore[misc]
    """Marks a model as having experts. DeepSpeed heeds expert parameters only if it finds a layer of this class."""

    def __init__(self, experts: int) -> None:
        nn.Module.__init__(self)
        self.num_experts = experts

    def set_deepspeed_parallelism(self, *_: Any) -> None:
        """Do nothing, since the process groups exist already."""


def declare_experts(
    model: nn.Module, experts: Iterable[nn.Parameter], ranks: Ranks, expert_group: dist.ProcessGroup
) -> dict[str, Any]:
    """Register the experts with DeepSpeed. Return the keys by which it knows the optimizer's groups of experts."""
    job = ranks.job
    # DeepSpeed reads the group's size from this name.
    name = f"ep_size_{job.ep}"
    groups._EXPERT_PARALLEL_GROUP[name] = expert_group
    groups._EXPERT_DATA_PARALLEL_GROUP[name] = ranks.group_along(job.layout.expert_data)
    # Without this, a bf16 pipeline's gradient norm leaves out the experts of the other tensor ranks.
    groups.expert_tensor_parallel_world_size = job.mp
    model.add_module("expert_mark", _Mark(job.experts))
    for parameter in experts:
        vars(parameter).update(allreduce=False, group_name=name)
    return {"moe": True, "name": name}
