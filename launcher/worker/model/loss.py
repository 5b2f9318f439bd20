"""Cross-entropy in fp32 that never holds fp32 logits whole. With a large vocabulary they outweigh all else."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.worker.parallel.collectives import all_gather

# On a GPU a slice has to outlast the launch of its kernels. On a CPU it has to fit the cache.
_SLICE_VALUES = {"cuda": 2**24, "cpu": 2**18}


def cross_entropy(logits: Tensor, targets: Tensor, columns: range, group: dist.ProcessGroup | None = None) -> Tensor:
    """The mean loss. `logits` holds the token ids in `columns`, then padding; the ranks of `group` hold the rest."""
    loss: Tensor = _CrossEntropy.apply(logits, targets.reshape(-1, 1), columns, group)
    return loss


def _slices(logits: Tensor) -> list[slice]:
    rows = max(1, _SLICE_VALUES[logits.device.type] // logits.shape[1])
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, columns: range, group: dist.ProcessGroup | None) -> Tensor:
        is_held = (targets >= columns.start) & (targets < columns.stop)
        places = (targets - columns.start) * is_held
        log_total = torch.cat([logits[rows, : len(columns)].float().logsumexp(1, True) for rows in _slices(logits)])
        target_score = logits.gather(1, places).float() * is_held
        if group is not None:
            shares = all_gather(torch.stack([log_total, target_score]).unsqueeze(0), group)
            log_total, target_score = shares[:, 0].logsumexp(0), shares[:, 1].sum(0)
        ctx.save_for_backward(logits, log_total, places, is_held)
        ctx.width = len(columns)
        return torch.mean(log_total - target_score)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        logits, log_total, places, is_held = ctx.saved_tensors
        result, weight = torch.empty_like(logits), gradient / len(logits)
        for rows in _slices(logits):
            errors = (logits[rows] - log_total[rows]).exp_()
            errors[:, ctx.width :] = 0
            result[rows] = errors.scatter_add_(1, places[rows], -is_held[rows].float()).mul_(weight)
        return result, None, None, None
