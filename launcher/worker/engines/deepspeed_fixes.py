"""Works around DeepSpeed's bugs on any device. Each workaround has a test that fails without it."""

import math
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from deepspeed.runtime.pipe.schedule import ReduceGrads, ReduceTiedGrads
from torch import Tensor
from torch.optim import Optimizer

from launcher.backends.deepspeed import is_sharded_anyway
from launcher.compat.deepspeed.optimizer import has_bf16_optimizer
from launcher.job.spec import Job
from launcher.worker.optim.gradients import clip_gradients, scaling_backward
from launcher.worker.ranks import Ranks

if TYPE_CHECKING:
    from launcher.worker.slabs import Slab


def skip_compiler_start() -> None:
    """Import DeepSpeed's Muon optimizer with `torch.compile` disabled.

    ZeRO imports it only to look at it, and its decorators take seconds to start the compiler.
    """
    real_compile = torch.compile
    vars(torch)["compile"] = _leave_uncompiled
    try:
        import deepspeed.runtime.zero.muon.original_muon  # noqa: F401
    finally:
        torch.compile = real_compile


def _leave_uncompiled(function: Any = None, **options: Any) -> Any:
    """Stand in for `torch.compile`, as a decorator with or without options."""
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


def groups_on_every_stage(ranks: Ranks, own_groups: int) -> int:
    """Return how many optimizer groups this stage may have.

    Pipeline stages that reduce each group's norm together hang unless they all have the same number.
    """
    job = ranks.job
    reduces_once = has_bf16_optimizer(job) or (job.zero == 0 and is_sharded_anyway(job))
    if job.pp == 1 or reduces_once:
        return own_groups
    return -ranks.largest(-own_groups)[0]


def keep_tensor_ranks_copies_equal(optimizer: Optimizer, slabs: "list[Slab]", ranks: Ranks) -> None:
    """After each step, broadcast the first tensor rank's values of the tensors that are not split.

    ZeRO packs these copies beside each rank's own shards, with which their 8-bit moments then share scales. Copies of a
    router that drift apart would send one token to different experts.
    """
    job = ranks.job
    group = ranks.group_along(job.layout.tensor)
    places = [
        (slab.values.view(-1), piece)
        for slab in slabs
        for piece in slab.pieces
        if not job.model_spec.tensors[piece.name].is_split
    ]
    copies = [values[piece.offset : piece.offset + piece.length] for values, piece in places]

    def follow_first_rank(*_: Any) -> None:
        packed = torch.cat(copies).to(ranks.device)
        dist.broadcast(packed, src=dist.get_global_rank(group, 0), group=group)
        for copy, values in zip(copies, packed.split([len(copy) for copy in copies]), strict=True):
            copy.copy_(values)

    if copies:
        optimizer.register_step_post_hook(follow_first_rank)


def forget_hidden_step(optimizer: Optimizer) -> None:
    """Clear the optimizer state of the step that DeepSpeed takes while it starts.

    It takes that step at stage 0 in 16 bits, from weights that are not set yet.
    """
    optimizer.state.clear()


def scale_loss(loss: Tensor, scale: float) -> Tensor:
    """Apply the fp16 loss scale. At stage 0, DeepSpeed divides the gradients by a scale that it never applied."""
    return scaling_backward(loss, scale)


def reduce_tied_wide_gradients(engine: Any) -> None:
    """Make the pipeline's sum over tied weights use `grad_accum`, where ZeRO 1 keeps fp32 gradients."""
    if not getattr(engine.optimizer, "use_grad_accum_attribute", False):
        return
    tied = engine.module.get_tied_weights_and_groups()
    engine.module.get_tied_weights_and_groups = lambda: [
        (SimpleNamespace(grad=weight.grad_accum), group) for weight, group in tied
    ]


def reduce_tied_gradients_last(engine: Any) -> None:
    """Sum a tied table's gradients over the stages after the data ranks' reduction, if that leaves them whole.

    Each stage's reduction rounds in its own way, so in DeepSpeed's order the two tables drift apart.
    """
    if engine.zero_optimization() and not engine.using_bf16_optimizer:
        return
    steps = engine._INSTRUCTION_MAP
    engine._INSTRUCTION_MAP = steps | {ReduceTiedGrads: steps[ReduceGrads], ReduceGrads: steps[ReduceTiedGrads]}
