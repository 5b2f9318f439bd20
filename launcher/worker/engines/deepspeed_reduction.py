"""Sums and reduces the gradients of DeepSpeed's bf16 optimizer while the backward pass is still under way.

DeepSpeed itself keeps every 16-bit gradient until the pass has ended, and only then begins to send.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass
class _Bucket:
    """Holds the stretch of DeepSpeed's own fp32 gradients that belongs to some neighbouring parameters."""

    gradients: Tensor
    group: dist.ProcessGroup
    parameters: int
    arrived: int = 0
    sending: Any = None

    def send(self) -> None:
        if self.sending is None and self.group.size() > 1:
            self.sending = dist.all_reduce(self.gradients, group=self.group, async_op=True)


class EarlyReduction:
    def __init__(self, engine: Any) -> None:
        self._engine, self._wrapper = engine, engine.optimizer
        # A config that asks for other arithmetic leaves the sending to DeepSpeed.
        self._sends = (
            engine.communication_data_type == torch.float32
            and engine.postscale_gradients()
            and engine.gradient_predivide_factor() == 1
        )
        engine.enable_backward_allreduce = not self._sends
        self._buckets: list[_Bucket] = []
        for group in range(len(self._wrapper.bf16_groups)):
            self._add_buckets(group)

    def _add_buckets(self, group: int) -> None:
        parameters = self._wrapper.bf16_groups[group]
        flat, ranks = self._wrapper.fp32_groups_gradients_flat[group], self._wrapper.real_dp_process_group[group]
        start = stop = 0
        members = []
        for index, parameter in enumerate(parameters):
            members.append(index)
            stop += parameter.numel()
            if stop - start < self._engine.zero_reduce_bucket_size() and index < len(parameters) - 1:
                continue
            bucket = _Bucket(flat[start:stop], ranks, len(members))
            self._buckets.append(bucket)
            for member in members:
                parameters[member].register_post_accumulate_grad_hook(partial(self._take, group, member, bucket))
            start, members = stop, []

    def _take(self, group: int, index: int, bucket: _Bucket, parameter: Any) -> None:
        # With `immediate_grad_update`, DeepSpeed's own hook has taken it already.
        if parameter.grad is not None:
            self._wrapper.fp32_groups_gradients[group][index].view_as(parameter).add_(parameter.grad)
            self._wrapper.fp32_groups_has_gradients[group][index] = True
            parameter.grad = None
        if self._sends and self._engine.zero_overlap_comm() and self._engine.is_gradient_accumulation_boundary():
            bucket.arrived += 1
            if bucket.arrived == bucket.parameters:
                bucket.send()

    def after_backward(self) -> None:
        if not (self._sends and self._engine.is_gradient_accumulation_boundary()):
            return
        for bucket in self._buckets:
            bucket.send()
        for bucket in self._buckets:
            if bucket.sending is not None:
                bucket.sending.wait()
            if self._engine.dp_world_size > 1:
                # The experts' gradients are divided by this size too, as DeepSpeed does.
                bucket.gradients.div_(self._engine.dp_world_size)
            bucket.arrived, bucket.sending = 0, None
