"""Implements a mixture of experts. Every token goes to its top k, however many others go there too."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.job.spec import Job
from launcher.worker.model.grouped import collect, grouped_product, spread
from launcher.worker.model.layers import LayerFactory


class Experts(nn.Module):
    """Holds this rank's experts. Their matrices lie one below the other, so that a backend can shard them by rows."""

    def __init__(self, rows: int, hidden: int, gradient_scale: float, *, is_gated: bool) -> None:
        super().__init__()
        self.gradient_scale = gradient_scale
        self.gate = nn.Parameter(torch.empty(rows, hidden)) if is_gated else None
        self.up = nn.Parameter(torch.empty(rows, hidden))
        self.down = nn.Parameter(torch.empty(rows, hidden))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)

        def product(x: Tensor, weight: Tensor, *, is_down: bool = False) -> Tensor:
            result: Tensor = grouped_product(x, weight, ends, is_down=is_down, gradient_scale=self.gradient_scale)
            return result

        if self.gate is None:
            inner = functional.gelu(product(rows, self.up), approximate="tanh")
        else:
            inner = functional.silu(product(rows, self.gate)) * product(rows, self.up)
        return product(inner, self.down, is_down=True)


class Mixture(nn.Module):
    """Routes tokens to experts. Each tensor rank routes all of its group's, and computes its own experts' part."""

    def __init__(self, job: Job, factory: LayerFactory, *, is_gated: bool) -> None:
        super().__init__()
        assert job.model_spec.mixture
        self.job, self.factory, self.spec = job, factory, job.model_spec.mixture
        self.share = self.spec.share(factory.layout)
        self.router = nn.Parameter(torch.empty(self.spec.experts, job.hidden))
        rows = self.share.experts * self.share.width
        self.experts = Experts(rows, job.hidden, factory.experts.gradient_scale, is_gated=is_gated)
        # The gradient with which the backend begins a micro-batch's backward pass.
        self.loss_gradient: Tensor | float = 1.0
        # The last training micro-batch's router loss, and then how many rows each expert got.
        self.tally = torch.zeros(0)

    # This is not compiled, since its tensors' sizes change with every batch.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor) -> Tensor:
        x = self.factory.enter_split(x)
        weights, chosen, counts = self._route(x)
        order, counts = self._own_choices(chosen.flatten().argsort(stable=True), counts)
        rows = self.factory.experts.run(self.experts, spread(x, order, self.spec.top_k), counts)
        rows = rows * weights.flatten().index_select(0, order).to(rows.dtype).unsqueeze(1)
        return self.factory.leave_split(collect(rows, order, self.spec.top_k, len(x)))

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each token's expert weights and expert numbers, and how many tokens chose each expert."""
        # In 16 bits, many scores would be exact ties.
        scores = functional.linear(x.float(), self.factory.summing_gradients(self.router).float())
        probabilities = scores.softmax(-1)
        weights, chosen = probabilities.topk(self.spec.top_k)
        if self.spec.norm_top_k:
            weights = weights / weights.sum(-1, keepdim=True)
        by_sequence = chosen.view(len(x) // self.factory.own_positions(self.job.seq), -1)
        counts = by_sequence.new_zeros(len(by_sequence), self.spec.experts)
        counts.scatter_add_(1, by_sequence, torch.ones_like(by_sequence))
        if self.training:
            weights = self._with_router_loss(weights, probabilities, counts)
        return weights, chosen, counts.sum(0)

    def _with_router_loss(self, weights: Tensor, probabilities: Tensor, counts: Tensor) -> Tensor:
        """Attach the router loss to `weights`.

        The loss is taken for each sequence, and so does not depend on which sequences share a micro-batch.
        """
        shares = self.factory.context.summed(counts) / (self.job.seq * self.spec.top_k)
        mean_probabilities = probabilities.view(len(counts), -1, self.spec.experts).mean(1)
        loss = self.spec.experts * (shares * mean_probabilities).sum(1).mean()
        self.tally = torch.cat([loss.detach().unsqueeze(0), counts.sum(0).float()])
        # Every tensor rank takes this loss, and their gradients are summed.
        gradient = self.loss_gradient * (self.job.router_loss / self.factory.layout.mp)
        carrier: Tensor = _CarriesLoss.apply(weights, loss, gradient)
        return carrier

    def _own_choices(self, order: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        if self.share.tensor_parts == 1:
            return order, counts
        part = self.share.tensor_part_of(self.factory.head_share)
        by_part = counts.view(self.share.tensor_parts, -1)
        return order.split(by_part.sum(1).tolist())[part], by_part[part]


class _CarriesLoss(torch.autograd.Function):
    """Passes `x` on, and on the way back gives `loss` its gradient. No loss then has to cross a pipeline's stages."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, loss_gradient: Tensor | float) -> Tensor:
        ctx.loss_gradient = loss_gradient
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient.new_ones(()) * ctx.loss_gradient, None
