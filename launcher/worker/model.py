"""GPT-2. It knows nothing of backends: a pipeline asks for some of its blocks, and `Parts` supplies its layers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from launcher.job.spec import Job
from launcher.worker.dropout import Dropout
from launcher.worker.loss import cross_entropy


class Embedding(nn.Module):
    """The token table, which is the output layer too."""

    def __init__(self, rows: int, hidden: int, padding: int = 0) -> None:
        super().__init__()
        self.weight, self.padding = nn.Parameter(torch.empty(rows, hidden)), padding

    def forward(self, x: Tensor, to_logits: bool = False) -> Tensor:
        if not to_logits:
            return functional.embedding(x, self.weight)
        weight = functional.pad(self.weight, (0, 0, 0, self.padding)) if self.padding else self.weight
        return functional.linear(x, weight)


class Expand(nn.Module):
    """A linear layer whose weight is [out, in]."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class Contract(nn.Module):
    """A linear layer whose weight is [in, out], so that it too splits along its first axis."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)


class Parts:
    """The layers of an unsharded model. Tensor parallelism supplies others."""

    # Which share of the heads, and of the tokens, this rank holds. Different shares get different dropout masks.
    head_share = 0
    token_share = 0

    def __init__(self, padding: int = 0) -> None:
        """The logits get `padding` more columns, which the loss leaves out."""
        self.padding = padding

    def embedding(self, vocab: int, hidden: int) -> Embedding:
        return Embedding(vocab, hidden, self.padding)

    def expand(self, inputs: int, outputs: int) -> nn.Module:
        return Expand(inputs, outputs)

    def contract(self, inputs: int, outputs: int) -> nn.Module:
        return Contract(inputs, outputs)

    def norm(self, hidden: int) -> nn.Module:
        return nn.LayerNorm(hidden)

    def own_tokens(self, x: Tensor) -> Tensor:
        return x

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, targets, range(logits.shape[1] - self.padding))


class Attention(nn.Module):
    def __init__(self, job: Job, parts: Parts) -> None:
        super().__init__()
        self.job, self.head_share = job, parts.head_share
        self.qkv = parts.expand(job.hidden, 3 * job.hidden)
        self.out = parts.contract(job.hidden, job.hidden)

    def forward(self, x: Tensor, dropout: Dropout) -> Tensor:
        qkv = self.qkv(x)
        if self.job.recompute == "selective" and torch.is_grad_enabled():
            mixed = checkpoint(self._attend, qkv, dropout, use_reentrant=False, preserve_rng_state=False)
        else:
            mixed = self._attend(qkv, dropout)
        output: Tensor = self.out(mixed)
        return output

    def _attend(self, qkv: Tensor, dropout: Dropout) -> Tensor:
        seq, width, tokens = self.job.seq, self.job.hidden // self.job.heads, len(qkv)
        query, key, value = (part.transpose(1, 2) for part in qkv.view(tokens // seq, seq, -1, 3, width).unbind(3))
        if rate := dropout.rate:
            dropout.seed_mask(qkv.device, 0, self.head_share)
        if self.job.attention == "flash":
            mixed = functional.scaled_dot_product_attention(query, key, value, dropout_p=rate, is_causal=True)
        else:
            future = torch.ones(seq, seq, dtype=torch.bool, device=qkv.device).triu(1)
            scores = ((query / math.sqrt(width)) @ key.mT).masked_fill(future, -math.inf)
            mixed = functional.dropout(scores.softmax(-1), rate) @ value
        return mixed.transpose(1, 2).reshape(tokens, -1)


class Block(nn.Module):
    def __init__(self, job: Job, layer: int, parts: Parts) -> None:
        super().__init__()
        self.layer, self.token_share = layer, parts.token_share
        self.norm1 = parts.norm(job.hidden)
        self.attention = Attention(job, parts)
        self.norm2 = parts.norm(job.hidden)
        self.up = parts.expand(job.hidden, 4 * job.hidden)
        self.down = parts.contract(4 * job.hidden, job.hidden)

    def forward(self, x: Tensor, dropout: Dropout) -> Tensor:
        x = x + dropout(self.attention(self.norm1(x), dropout), 1, self.token_share)
        inner = functional.gelu(self.up(self.norm2(x)), approximate="tanh")
        return x + dropout(self.down(inner), 2, self.token_share)


class GPT(nn.Module):
    """Maps [batch, seq] tokens to [batch * seq, vocab] logits. Between blocks, activations are [tokens, hidden].

    With `layers`, it is one chunk of a pipeline: only the first embeds, and only the last gives logits.
    """

    def __init__(self, job: Job, parts: Parts | None = None, layers: range | None = None) -> None:
        super().__init__()
        layers = range(job.layers) if layers is None else layers
        self.job, self.parts = job, parts or Parts()
        self.is_first, self.is_last = layers.start == 0, layers.stop == job.layers
        self.reentrant_recompute = False
        self._step_seed = self._micro_batch = 0
        if self.is_first or self.is_last:
            self.embedding = self.parts.embedding(job.vocab, job.hidden)
        if self.is_first:
            self.positions = Embedding(job.max_positions, job.hidden)
        self.blocks = nn.ModuleDict({str(layer): Block(job, layer, self.parts) for layer in layers})
        if self.is_last:
            self.norm = self.parts.norm(job.hidden)

    def begin_step(self, seed: int) -> None:
        self._step_seed, self._micro_batch = seed, 0

    def forward(self, x: Tensor) -> Tensor:
        dropout = Dropout(self.job.dropout if self.training else 0.0, hash((self._step_seed, self._micro_batch)))
        self._micro_batch += 1
        if self.is_first:
            x = self.embedding(x) + self.positions(torch.arange(self.job.seq, device=x.device))
            x = self.parts.own_tokens(dropout(x).flatten(0, 1))
        blocks = list(self.blocks.values())
        if self.job.recompute == "full" and torch.is_grad_enabled():
            for start in range(0, len(blocks), self.job.ckpt_layers):
                chunk = blocks[start : start + self.job.ckpt_layers]
                x = checkpoint(
                    _run, chunk, x, dropout, use_reentrant=self.reentrant_recompute, preserve_rng_state=False
                )
        else:
            x = _run(blocks, x, dropout)
        if self.is_last:
            x = self.embedding(self.norm(x), to_logits=True)
        return x


def _run(blocks: Sequence[nn.Module], x: Tensor, dropout: Dropout) -> Tensor:
    for block in blocks:
        x = block(x, dropout.within(block.layer))
    return x
