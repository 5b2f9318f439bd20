"""Workarounds for DeepSpeed's bugs on any device. Each has a test that fails without it."""

import math
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from launcher.backends.deepspeed import is_sharded_anyway
from launcher.job.spec import Job
from launcher.worker.gradients import clip_gradients, scaling_backward
from launcher.worker.ranks import Ranks

if TYPE_CHECKING:
    from launcher.worker.engines.base import Slab


def skip_compiler_start() -> None:
    """ZeRO imports the Muon optimizer only to look at it, and its decorators take seconds to start the compiler."""
    real_compile = torch.compile
    vars(torch)["compile"] = _leave_uncompiled
    try:
        import deepspeed.runtime.zero.muon.original_muon  # noqa: F401
    finally:
        torch.compile = real_compile


def _leave_uncompiled(function: Any = None, **options: Any) -> Any:
    """Stands in for `torch.compile`, as a decorator with or without options."""
    if function is None:
        return _leave_uncompiled
    return function


def runs_without_zero(job: Job) -> bool:
    return job.zero == 0 and not is_sharded_anyway(job)


class WithoutZero:
    """Clips in DeepSpeed's place. At stage 0 its norm misses other ranks' tensor shards and pipeline stages."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.norm: Tensor | float = math.nan

    def attach(self, optimizer: Optimizer, slabs: "list[Slab]") -> None:
        def clip(*_: Any) -> None:
            gradients = {slab.pieces[0].name: slab.owner.grad for slab in slabs if slab.owner.grad is not None}
            self.norm = clip_gradients(gradients, self.ranks, self.ranks.job.layout.sharded_over(1))

        optimizer.register_step_pre_hook(clip)


def forget_hidden_step(optimizer: Optimizer) -> None:
    """At stage 0 in 16 bits, DeepSpeed takes a step while it starts, from weights that are not set yet."""
    optimizer.state.clear()


def scale_loss(loss: Tensor, scale: float) -> Tensor:
    """At stage 0, DeepSpeed divides fp16 gradients by a loss scale that it never multiplied the loss by."""
    return scaling_backward(loss, scale)


def reduce_tied_wide_gradients(engine: Any) -> None:
    """ZeRO 1 keeps fp32 gradients in `grad_accum`, where the pipeline's sum over tied weights does not look."""
    if not getattr(engine.optimizer, "use_grad_accum_attribute", False):
        return
    tied = engine.module.get_tied_weights_and_groups()
    engine.module.get_tied_weights_and_groups = lambda: [
        (SimpleNamespace(grad=weight.grad_accum), group) for weight, group in tied
    ]
