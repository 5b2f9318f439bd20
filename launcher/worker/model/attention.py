"""Causal attention, fused or plain."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def causal_attention(query: Tensor, key: Tensor, value: Tensor, dropout_rate: float, *, is_fused: bool) -> Tensor:
    """All three, and the result, are [batch, heads, seq, head width]."""
    if is_fused:
        return functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout_rate, is_causal=True)
    seq, width = query.shape[-2:]
    future = torch.ones(seq, seq, dtype=torch.bool, device=query.device).triu(1)
    scores = ((query / math.sqrt(width)) @ key.mT).masked_fill(future, -math.inf)
    return functional.dropout(scores.softmax(-1), dropout_rate) @ value
