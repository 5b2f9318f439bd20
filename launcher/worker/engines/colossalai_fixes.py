"""Works around ColossalAI's bugs on any device. Each workaround has a test that fails without it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from colossalai.zero.gemini import gemini_optimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim.adamw import adamw


class _GeminiAdamW(torch.optim.AdamW):
    """Runs torch's fused AdamW with Gemini's conventions: 16-bit gradients, still to be divided by `div_scale`.

    Gemini's own HybridAdam compiles C++ at first use, and forgets `div_scale`, and with it the clipping,
    for bf16 state on the host.
    """

    @torch.no_grad()
    def step(self, closure: Any = None, div_scale: float = -1) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["step"] = torch.zeros((), device=parameter.device)
                    state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
                adamw(
                    [parameter],
                    [parameter.grad.float().div_(div_scale if div_scale > 0 else 1.0)],
                    [state["exp_avg"]],
                    [state["exp_avg_sq"]],
                    [],
                    [state["step"]],
                    fused=True,
                    amsgrad=False,
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    lr=group["lr"],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    maximize=False,
                )


def forget_accumulated_gradients(wrapper: Any) -> None:
    """Make Gemini start the next step's gradients afresh.

    After an fp16 overflow it would go on adding to the infinite gradients, and so never take another step.
    """
    wrapper.chunk_manager.accumulating_grads = False


@contextlib.contextmanager
def allowing_early_validation(manager: Any) -> Iterator[None]:
    """Allow a validation before the first training step.

    Automatic placement learns from that step, and refuses to validate before it.
    """
    if not (manager.need_warmup and manager.is_warmup()):
        yield
        return
    # Only that refusal checks the policy's name. Chunks are evicted as in the first step.
    policy_name, manager.policy_name = manager.policy_name, "static"
    try:
        yield
    finally:
        manager.policy_name = policy_name
        manager.compute_list.clear()


def silence_needless_ddp(model: Any) -> None:
    """Turn off the gradient sync of the DDP that the hybrid plugin adds even to ZeRO when there is one replica.

    That DDP hands back gradients that ZeRO has already counted.
    """
    if isinstance(model.module, DistributedDataParallel):
        model.module.require_backward_grad_sync = False


def count_all_experts_in_norm(wrapper: Any, plugin: Any) -> None:
    """Take the gradient norm over the experts of all ranks.

    The MoE plugin counts only each rank's own experts, so every rank would clip differently.
    """
    norm_over = wrapper._compute_grad_norm
    wrapper._compute_grad_norm = lambda dp_pg, gradients: norm_over(plugin.mixed_dp_group, gradients)


def reduce_vectors_last(wrapper: Any) -> None:
    """Hold the vectors' gradients back until the matrices' have been added to ZeRO's buckets.

    ZeRO sends its bucket whenever the optimizer's group changes, and matrices and vectors come in turn.
    """
    add_to_bucket, finish = wrapper._add_to_bucket, wrapper._reduce_grad
    vectors: list[tuple[torch.Tensor, int]] = []

    def add_or_hold(parameter: torch.Tensor, group: int) -> None:
        if parameter.dim() == 1:
            vectors.append((parameter, group))
        else:
            add_to_bucket(parameter, group)

    def finish_with_vectors(partitions: bool) -> None:
        for parameter, group in vectors:
            add_to_bucket(parameter, group)
        vectors.clear()
        finish(partitions)

    wrapper._add_to_bucket, wrapper._reduce_grad = add_or_hold, finish_with_vectors


def gemini_adamw() -> Any:
    gemini_optimizer._AVAIL_OPTIM_LIST.add(_GeminiAdamW)
    return _GeminiAdamW
