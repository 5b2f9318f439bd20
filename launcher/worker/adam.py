"""AdamW in 32 and 8 bits, and its moments as plain fp32 tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from launcher.job.spec import Job

_BLOCK_8BIT = 256
# DeepSpeed flattens each group into one tensor. bitsandbytes counts its values in 32 bits, and a checkpoint
# has to hold its moments in fp32 for a moment.
_LARGEST_8BIT_SHARE = 2**27


def decay_groups(job: Job, named: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    matrices: list[list[Tensor]] = [[]]
    vectors, size = [], 0
    for name, parameter in named.items():
        if not job.model_spec.tensors[name].decays:
            vectors.append(parameter)
            continue
        if job.optimizer == "adamw8bit" and size >= _LARGEST_8BIT_SHARE * job.dp:
            matrices, size = [*matrices, []], 0
        matrices[-1].append(parameter)
        size += getattr(parameter, "ds_numel", parameter.numel())
    groups = [{"params": group, "weight_decay": job.weight_decay} for group in matrices]
    return [*groups, {"params": vectors, "weight_decay": 0.0}]


def make_adamw(job: Job, named: Mapping[str, Tensor], kind: Any = None) -> Optimizer:
    settings: dict[str, Any] = {"lr": job.lr, "betas": job.betas, "eps": job.eps}
    if job.optimizer == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        kind = AdamW8bit
    elif kind is None:
        # torch's fused kernel serves GPU and host alike, so that offload compiles nothing either.
        kind, settings["fused"] = torch.optim.AdamW, True
    optimizer: Optimizer = kind(decay_groups(job, named), **settings)
    return optimizer


def state_bytes(optimizer: Optimizer) -> int:
    tensors = {
        id(v): v for state in optimizer.state.values() for v in state.values() if isinstance(v, Tensor) and v.dim()
    }
    return sum(tensor.nbytes for tensor in tensors.values())


def updates_made(optimizer: Optimizer) -> int:
    """Fewer than the job's steps if fp16 overflows made it skip some."""
    return next((int(state["step"]) for state in optimizer.state.values() if "step" in state), 0)


def read_moments(state: Mapping[str, Any] | None, like: Tensor) -> tuple[Tensor, Tensor]:
    if not state:
        return torch.zeros_like(like), torch.zeros_like(like)
    if "exp_avg" in state:
        return state["exp_avg"], state["exp_avg_sq"]
    if "absmax1" not in state:
        return state["state1"], state["state2"]
    from bitsandbytes.functional import dequantize_blockwise

    first, second = (
        dequantize_blockwise(
            state[f"state{n}"], absmax=state[f"absmax{n}"], code=state[f"qmap{n}"], blocksize=_BLOCK_8BIT
        )
        for n in (1, 2)
    )
    return first, second


def write_moments(optimizer: Any, owner: Tensor, moments: tuple[Tensor, Tensor], updates: int) -> None:
    if not hasattr(optimizer, "init_state"):
        step = torch.tensor(float(updates), device=moments[0].device)
        optimizer.state[owner] = {"step": step, "exp_avg": moments[0], "exp_avg_sq": moments[1]}
        return
    from bitsandbytes.functional import quantize_blockwise

    # It looks the tensor up in the first group, which ZeRO 3 leaves empty between steps.
    group = optimizer.param_groups[0]
    members, group["params"] = group["params"], [owner]
    optimizer.init_state(group, owner, 0, 0)
    group["params"] = members
    state = optimizer.state[owner]
    state["step"] = updates
    for n, moment in enumerate(moments, 1):
        # bitsandbytes keeps small tensors' moments in fp32.
        if f"absmax{n}" in state:
            moment, scales = quantize_blockwise(moment, code=state[f"qmap{n}"], blocksize=_BLOCK_8BIT)
            state[f"absmax{n}"].copy_(scales.absmax)
        state[f"state{n}"].copy_(moment)


def quantized_state(optimizer: Optimizer, owner: Tensor) -> dict[str, Tensor]:
    """The 8-bit codes and scales themselves. Quantizing their fp32 form again would not give them back exactly."""
    state = optimizer.state.get(owner, {})
    return {key: state[key] for key in ("state1", "state2", "absmax1", "absmax2")} if "absmax1" in state else {}
