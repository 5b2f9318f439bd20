"""The layers that decoders are made of, and the factory through which tensor parallelism replaces them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.worker.model.loss import cross_entropy


class Embedding(nn.Module):
    """A table of tokens or positions, which can serve as the output layer too."""

    def __init__(self, rows: int, hidden: int, padding: int = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, hidden))
        self.padding = padding

    def forward(self, x: Tensor, to_logits: bool = False) -> Tensor:
        if not to_logits:
            return functional.embedding(x, self.weight)
        weight = functional.pad(self.weight, (0, 0, 0, self.padding)) if self.padding else self.weight
        return functional.linear(x, weight)


class ColumnLinear(nn.Module):
    """A linear layer whose weight is [out, in]. Tensor parallelism splits its outputs."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class RowLinear(nn.Module):
    """A linear layer whose weight is [in, out]. Tensor parallelism splits its inputs, along the first axis."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)


class LayerFactory:
    """The layers of an unsharded model. Tensor parallelism supplies others."""

    # Which share of the heads, and of the tokens, this rank holds. Different shares get different dropout masks.
    head_share = 0
    token_share = 0

    def __init__(self, padding: int = 0) -> None:
        """The logits get `padding` more columns, which the loss leaves out."""
        self.padding = padding

    def embedding(self, vocab: int, hidden: int) -> Embedding:
        return Embedding(vocab, hidden, self.padding)

    def column_linear(self, inputs: int, outputs: int) -> nn.Module:
        return ColumnLinear(inputs, outputs)

    def row_linear(self, inputs: int, outputs: int) -> nn.Module:
        return RowLinear(inputs, outputs)

    def norm(self, hidden: int) -> nn.Module:
        return nn.LayerNorm(hidden)

    def own_tokens(self, x: Tensor) -> Tensor:
        return x

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, targets, range(logits.shape[1] - self.padding))
