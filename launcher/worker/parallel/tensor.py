"""Megatron's tensor and sequence parallelism as a `LayerFactory`.

The shards are plain tensors and the communication is part of autograd, so each backend sees an ordinary,
smaller model, and all three do the same arithmetic.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from launcher.job.spec import Job
from launcher.worker.model.layers import ColumnLinear, Embedding, LayerFactory, RowLinear
from launcher.worker.model.loss import cross_entropy
from launcher.worker.parallel.collectives import (
    GatherLinear,
    all_gather,
    all_reduce,
    exchange,
    keep,
    own_share,
    reduce_scatter,
)


class TensorParallel(LayerFactory):
    def __init__(self, job: Job, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group, self.by_token = group, job.sequence_parallel
        self.head_share = group.rank()
        self.token_share = group.rank() if self.by_token else 0
        self.rows = job.model.vocab_rows(job.mp)
        self.first_row = group.rank() * self.rows
        self.real_rows = min(self.rows, max(0, job.model.vocab - self.first_row))

    def embedding(self, vocab: int, hidden: int) -> Embedding:
        return _VocabEmbedding(self, hidden)

    def column_linear(self, inputs: int, outputs: int) -> nn.Module:
        return _SplitColumnLinear(self, inputs, outputs)

    def row_linear(self, inputs: int, outputs: int) -> nn.Module:
        return _SplitRowLinear(self, inputs, outputs)

    def norm(self, hidden: int) -> nn.Module:
        return _TokenShareNorm(self, hidden) if self.by_token else nn.LayerNorm(hidden)

    def own_tokens(self, x: Tensor) -> Tensor:
        return exchange(x, self.group, forward=own_share, backward=all_gather) if self.by_token else x

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, targets, range(self.first_row, self.first_row + self.real_rows), self.group)

    def column_product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.by_token:
            product: Tensor = GatherLinear.apply(x, weight, bias, self.group)
            return product
        return functional.linear(self.summing_gradients(x), weight, bias)

    def summing_gradients(self, x: Tensor) -> Tensor:
        """For a tensor that every rank holds whole but uses on its own share of the work."""
        return exchange(x, self.group, forward=keep, backward=all_reduce)


class _VocabEmbedding(Embedding):
    def __init__(self, factory: TensorParallel, hidden: int) -> None:
        super().__init__(factory.rows, hidden)
        self.factory = factory

    def forward(self, x: Tensor, to_logits: bool = False) -> Tensor:
        if to_logits:
            return self.factory.column_product(x, self.weight, None)
        rows = x - self.factory.first_row
        is_held = (rows >= 0) & (rows < self.factory.rows)
        found = functional.embedding(rows * is_held, self.weight) * is_held.unsqueeze(-1)
        return exchange(found, self.factory.group, forward=all_reduce, backward=keep)


class _SplitColumnLinear(ColumnLinear):
    def __init__(self, factory: TensorParallel, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs // factory.group.size())
        self.factory = factory

    def forward(self, x: Tensor) -> Tensor:
        return self.factory.column_product(x, self.weight, self.bias)


class _SplitRowLinear(RowLinear):
    def __init__(self, factory: TensorParallel, inputs: int, outputs: int) -> None:
        super().__init__(inputs // factory.group.size(), outputs)
        self.factory = factory

    def forward(self, x: Tensor) -> Tensor:
        factory, partial = self.factory, x @ self.weight
        if factory.by_token:
            total = exchange(partial, factory.group, forward=reduce_scatter, backward=all_gather)
            return total + factory.summing_gradients(self.bias)
        return exchange(partial, factory.group, forward=all_reduce, backward=keep) + self.bias


class _TokenShareNorm(nn.LayerNorm):
    def __init__(self, factory: TensorParallel, hidden: int) -> None:
        super().__init__(hidden)
        self.factory = factory

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.factory.summing_gradients(torch.stack([self.weight, self.bias]))
        return functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)
