"""Fuses the output layer and the cross-entropy, a chunk of tokens at a time, so that the logits never exist whole.

A chunk's gradients are taken in the forward pass, while its logits are there. So no product is done twice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import wrap_torch_function

from launcher.job.loss_chunks import chunk_count, slice_rows
from launcher.job.spec import Job
from launcher.worker.autocast import as_autocast
from launcher.worker.parallel.collectives import all_gather


def _to_probabilities(logits: Tensor, scale: Tensor) -> Tensor:
    """Overwrite the logits with their softmax times `scale`. Return the log of each row's sum of exponentials."""
    wide = logits.float()
    probabilities = wide.softmax(1)
    log_total = wide.amax(1, keepdim=True) - probabilities.amax(1, keepdim=True).log()
    logits.copy_(probabilities.mul_(scale))
    return log_total


def to_probabilities_for_compiler(logits: Tensor, scale: Tensor) -> Tensor:
    """Do what `_to_probabilities` does, in a form for which the compiler stores no fp32 copy."""
    log_total = logits.float().logsumexp(1, keepdim=True)
    logits.copy_((logits.float() - log_total).exp() * scale)
    return log_total


class _Gradients(NamedTuple):
    for_x: Tensor
    for_weight: Tensor


class OutputLoss:
    def __init__(self, job: Job, token_ids: range, group: dist.ProcessGroup | None = None) -> None:
        """Set up the loss for a table with the rows of `token_ids`, then padding. `group`'s ranks hold the rest."""
        self._token_ids, self._group = token_ids, group
        self._chunks, self._slice_rows = chunk_count(job), slice_rows(job)
        # What the backward pass is expected to begin with. In fp16 it keeps small gradients from vanishing.
        self.gradient: Tensor | float = 1.0
        # `--compile` replaces it with one that needs no slices.
        self.to_probabilities: Callable[[Tensor, Tensor], Tensor] = self._in_slices

    def __call__(self, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss over the tokens, in fp32."""
        loss: Tensor = _as_one_operator(self, as_autocast(x), as_autocast(weight), targets.reshape(-1, 1))
        return loss

    def _in_slices(self, logits: Tensor, scale: Tensor) -> Tensor:
        return torch.cat([_to_probabilities(rows, scale) for rows in logits.split(self._slice_rows)])

    def run(self, x: Tensor, weight: Tensor, targets: Tensor, gradients: _Gradients | None = None) -> Tensor:
        """Return the loss, and fill `gradients`."""
        scale = x.new_ones((), dtype=torch.float32) * self.gradient / len(x)
        losses = []
        for chunk in range(self._chunks):
            rows = slice(len(x) * chunk // self._chunks, len(x) * (chunk + 1) // self._chunks)
            scores = x[rows] @ weight.T
            losses.append(self._to_errors(scores, targets[rows], scale))
            if gradients:
                torch.mm(scores, weight, out=gradients.for_x[rows])
                # With a beta of 0, what the tensor held does not count.
                gradients.for_weight.addmm_(scores.T, x[rows], beta=1 if chunk else 0)
            del scores
        return torch.cat(losses).mean()

    def _to_errors(self, logits: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
        """Overwrite the logits with their gradient, and return each token's loss."""
        is_held = (targets >= self._token_ids.start) & (targets < self._token_ids.stop)
        places = (targets - self._token_ids.start) * is_held
        target_score = logits.gather(1, places).float() * is_held
        if logits.shape[1] > len(self._token_ids):
            # Avoid minus infinity, since a rank may hold only padding.
            logits[:, len(self._token_ids) :].fill_(torch.finfo(logits.dtype).min)
        log_total = self.to_probabilities(logits, scale)
        if self._group is not None:
            own_log_total = log_total
            shares = all_gather(torch.stack([log_total, target_score]).unsqueeze(0), self._group)
            log_total, target_score = shares[:, 0].logsumexp(0), shares[:, 1].sum(0)
            logits.mul_((own_log_total - log_total).exp().to(logits.dtype))
        losses = log_total - target_score
        # Compute this in fp32, because a probability near 1 would lose its distance from 1 in 16 bits.
        at_target = (torch.expm1(-losses) * scale).to(logits.dtype)
        logits.scatter_(1, places, torch.where(is_held, at_target, logits.gather(1, places)))
        return losses


# ColossalAI's Gemini gathers a weight only for the operators that it can see.
@wrap_torch_function(lambda loss, x, weight, targets: (x, weight))
def _as_one_operator(loss: OutputLoss, x: Tensor, weight: Tensor, targets: Tensor) -> Any:
    if torch.is_grad_enabled():
        return _WithGradients.apply(x, weight, targets, loss)
    return loss.run(x, weight, targets)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, loss: OutputLoss) -> Tensor:
        ctx.gradients, ctx.expected = _Gradients(x.new_empty(x.shape), x.new_empty(weight.shape)), loss.gradient
        return loss.run(x, weight, targets, ctx.gradients)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        # Autograd takes a gradient without copying it only if nothing else refers to it.
        for_x, for_weight = ctx.gradients
        del ctx.gradients
        surprise = gradient / ctx.expected
        return for_x.mul_(surprise), for_weight.mul_(surprise), None, None
