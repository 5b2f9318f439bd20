"""GPT-2. It knows nothing of backends: a pipeline asks for some of its blocks, and `Parts` supplies its layers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from launcher.job.spec import Job
from launcher.worker.loss import cross_entropy


class Embedding(nn.Module):
    """The token table, which is the output layer too."""

    def __init__(self, rows: int, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, hidden))

    def forward(self, x: Tensor, to_logits: bool = False) -> Tensor:
        return functional.linear(x, self.weight) if to_logits else functional.embedding(x, self.weight)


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

    def embedding(self, vocab: int, hidden: int) -> Embedding:
        return Embedding(vocab, hidden)

    def expand(self, inputs: int, outputs: int) -> nn.Module:
        return Expand(inputs, outputs)

    def contract(self, inputs: int, outputs: int) -> nn.Module:
        return Contract(inputs, outputs)

    def norm(self, hidden: int) -> nn.Module:
        return nn.LayerNorm(hidden)

    def own_tokens(self, x: Tensor) -> Tensor:
        return x

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, targets, range(logits.shape[1]))


def _seed_dropout(device: torch.device, *site: int) -> None:
    """Seeding each mask by its place makes it the same when recomputed, when resumed and on every backend."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(hash(site) & (2**63 - 1))


def _dropout(x: Tensor, rate: float, *site: int) -> Tensor:
    if not rate:
        return x
    _seed_dropout(x.device, *site)
    return functional.dropout(x, rate)


class Attention(nn.Module):
    def __init__(self, job: Job, parts: Parts) -> None:
        super().__init__()
        self.job, self.head_share = job, parts.head_share
        self.qkv = parts.expand(job.hidden, 3 * job.hidden)
        self.out = parts.contract(job.hidden, job.hidden)

    def forward(self, x: Tensor, rate: float, seed: int) -> Tensor:
        qkv = self.qkv(x)
        if self.job.recompute == "selective" and torch.is_grad_enabled():
            mixed = checkpoint(self._attend, qkv, rate, seed, use_reentrant=False, preserve_rng_state=False)
        else:
            mixed = self._attend(qkv, rate, seed)
        output: Tensor = self.out(mixed)
        return output

    def _attend(self, qkv: Tensor, rate: float, seed: int) -> Tensor:
        seq, width, tokens = self.job.seq, self.job.hidden // self.job.heads, len(qkv)
        query, key, value = (part.transpose(1, 2) for part in qkv.view(tokens // seq, seq, -1, 3, width).unbind(3))
        if rate:
            _seed_dropout(qkv.device, seed, 0, self.head_share)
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

    def forward(self, x: Tensor, rate: float, seed: int) -> Tensor:
        seed = hash((seed, self.layer))
        x = x + _dropout(self.attention(self.norm1(x), rate, seed), rate, seed, 1, self.token_share)
        inner = functional.gelu(self.up(self.norm2(x)), approximate="tanh")
        return x + _dropout(self.down(inner), rate, seed, 2, self.token_share)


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
        rate, seed = self.job.dropout if self.training else 0.0, hash((self._step_seed, self._micro_batch))
        self._micro_batch += 1
        if self.is_first:
            x = self.embedding(x) + self.positions(torch.arange(self.job.seq, device=x.device))
            x = self.parts.own_tokens(_dropout(x, rate, seed).flatten(0, 1))
        blocks = list(self.blocks.values())
        if self.job.recompute == "full" and torch.is_grad_enabled():
            for start in range(0, len(blocks), self.job.ckpt_layers):
                chunk = blocks[start : start + self.job.ckpt_layers]
                x = checkpoint(
                    _run, chunk, x, rate, seed, use_reentrant=self.reentrant_recompute, preserve_rng_state=False
                )
        else:
            x = _run(blocks, x, rate, seed)
        if self.is_last:
            x = self.embedding(self.norm(x), to_logits=True)
        return x


def _run(blocks: Sequence[nn.Module], x: Tensor, rate: float, seed: int) -> Tensor:
    for block in blocks:
        x = block(x, rate, seed)
    return x
