"""Gives ColossalAI fp32 gradients for 16-bit weights. Left to itself, it adds them up in the weights' type."""

from typing import Any

import torch
import torch.distributed as dist
from colossalai.zero.gemini.chunk import chunk as chunk_module
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel


def reduce_ddp_in_fp32(model: Any) -> None:
    """Widen the reduction at ZeRO 0: DDP's, or the plugin's own in a pipeline."""
    if isinstance(model.module, DistributedDataParallel):
        model.module.register_comm_hook(model.module.process_group, _mean_of_bucket)

    def sync_widely() -> None:
        for gradient in (parameter.grad for parameter in model.module.parameters() if parameter.grad is not None):
            wide = gradient.float()
            dist.all_reduce(wide, group=model.dp_group)
            gradient.copy_(wide.div_(model.dp_group.size()))

    if model.dp_group.size() > 1:
        model.sync_dp_grads = sync_widely


def _mean_of_bucket(group: Any, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
    wide = bucket.buffer().float().div_(group.size())
    sent: Future[Any] = dist.all_reduce(wide, group=group, async_op=True).get_future()
    return sent.then(lambda _: bucket.buffer().copy_(wide))


def keep_shards_in_fp32(wrapper: Any) -> None:
    """Keep ZeRO 2's gradient shards in fp32, since each micro-batch's reduced shard is added to the first one's."""
    add = wrapper._add_grad
    wrapper._add_grad = lambda gradient, *rest: add(gradient.float(), *rest)


class _WideCollectives:
    """Stands in for `torch.distributed` in Gemini's chunks."""

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    def reduce_scatter_tensor(self, shard: Tensor, whole: Tensor, group: Any, async_op: bool) -> None:
        wide = torch.empty_like(shard, dtype=torch.float32)
        dist.reduce_scatter_tensor(wide, whole.float(), group=group)
        shard.copy_(wide)


class GeminiSums:
    """Moves each micro-batch's reduced shards out of Gemini's 16-bit chunks, and the sums back in."""

    def __init__(self, wrapper: Any) -> None:
        vars(chunk_module)["dist"] = _WideCollectives()
        self._chunks = list(wrapper.chunk16_set)
        self._totals: list[Tensor] = []

    def take(self) -> None:
        shards = [chunk.grad_chunk.payload for chunk in self._chunks]
        if self._totals:
            self._totals = [
                total.to(shard.device).add_(shard) for total, shard in zip(self._totals, shards, strict=True)
            ]
        else:
            self._totals = [shard.float() for shard in shards]
        for shard in shards:
            shard.zero_()

    def give_back(self) -> None:
        for chunk, total in zip(self._chunks, self._totals, strict=True):
            gradients = chunk.grad_chunk
            gradients.payload.copy_(total)
            if gradients.l2_norm is not None:
                used = gradients.utilized_size if gradients.is_gathered else gradients.valid_end
                gradients.l2_norm = total[:used].norm().item() ** 2
        self._totals = []
