"""Computes causal attention, fused or plain."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def window_mask(seq: int, window: int, like: Tensor) -> Tensor:
    """Return a mask to add to the scores. Each token sees itself and those just before it, `window` in all."""
    is_seen = torch.ones(seq, seq, dtype=torch.bool, device=like.device).tril().triu(1 - window)
    return torch.zeros(seq, seq, dtype=like.dtype, device=like.device).masked_fill_(~is_seen, -math.inf)


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_rate: float, *, is_fused: bool, mask: Tensor | None = None
) -> Tensor:
    """Attend over tensors of [batch, heads, seq, head width], and return that shape.

    A `mask` has to hide the future too.
    """
    if is_fused:
        return functional.scaled_dot_product_attention(query, key, value, mask, dropout_rate, is_causal=mask is None)
    seq, width = query.shape[-2:]
    scores = (query / math.sqrt(width)) @ key.mT
    if mask is None:
        future = torch.ones(seq, seq, dtype=torch.bool, device=query.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    else:
        scores = scores + mask
    return functional.dropout(scores.softmax(-1), dropout_rate) @ value
