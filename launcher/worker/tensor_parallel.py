"""Megatron's tensor and sequence parallelism as `Parts` for the GPT.

The shards are plain tensors and the communication is part of autograd, so each backend sees an ordinary,
smaller model, and all three do the same arithmetic.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from launcher.job.spec import Job
from launcher.worker.collectives import (
    GatherLinear,
    all_gather,
    all_reduce,
    exchange,
    keep,
    own_share,
    reduce_scatter,
)
from launcher.worker.loss import cross_entropy
from launcher.worker.model import Contract, Embedding, Expand, Parts


class TensorParallel(Parts):
    def __init__(self, job: Job, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group, self.by_token = group, job.sequence_parallel
        self.head_share = group.rank()
        self.token_share = group.rank() if self.by_token else 0
        self.rows = job.vocab_rows
        self.first_row = group.rank() * self.rows
        self.real_rows = min(self.rows, max(0, job.vocab - self.first_row))

    def embedding(self, vocab: int, hidden: int) -> Embedding:
        return _VocabEmbedding(self, hidden)

    def expand(self, inputs: int, outputs: int) -> nn.Module:
        return _ColumnLinear(self, inputs, outputs)

    def contract(self, inputs: int, outputs: int) -> nn.Module:
        return _RowLinear(self, inputs, outputs)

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
    def __init__(self, parts: TensorParallel, hidden: int) -> None:
        super().__init__(parts.rows, hidden)
        self.parts = parts

    def forward(self, x: Tensor, to_logits: bool = False) -> Tensor:
        if to_logits:
            return self.parts.column_product(x, self.weight, None)
        rows = x - self.parts.first_row
        is_held = (rows >= 0) & (rows < self.parts.rows)
        found = functional.embedding(rows * is_held, self.weight) * is_held.unsqueeze(-1)
        return exchange(found, self.parts.group, forward=all_reduce, backward=keep)


class _ColumnLinear(Expand):
    def __init__(self, parts: TensorParallel, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs // parts.group.size())
        self.parts = parts

    def forward(self, x: Tensor) -> Tensor:
        return self.parts.column_product(x, self.weight, self.bias)


class _RowLinear(Contract):
    def __init__(self, parts: TensorParallel, inputs: int, outputs: int) -> None:
        super().__init__(inputs // parts.group.size(), outputs)
        self.parts = parts

    def forward(self, x: Tensor) -> Tensor:
        parts, partial = self.parts, x @ self.weight
        if parts.by_token:
            total = exchange(partial, parts.group, forward=reduce_scatter, backward=all_gather)
            return total + parts.summing_gradients(self.bias)
        return exchange(partial, parts.group, forward=all_reduce, backward=keep) + self.bias


class _TokenShareNorm(nn.LayerNorm):
    def __init__(self, parts: TensorParallel, hidden: int) -> None:
        super().__init__(hidden)
        self.parts = parts

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.parts.summing_gradients(torch.stack([self.weight, self.bias]))
        return functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)
