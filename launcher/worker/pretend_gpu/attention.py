"""Chooses the kernel of `scaled_dot_product_attention` as CUDA would, since the math kernel needs far more memory.

The conditions are those of torch's `sdp_utils.cpp`. On Hopper and Blackwell torch prefers cuDNN's kernel, which keeps
what these two keep.
"""

from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as switches

from .errors import BrokenRule

aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)
_WIDEST_FLASH_HEAD = 256


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not query.dtype == key.dtype == value.dtype:
        raise BrokenRule(f"attention needs one dtype, but got {query.dtype}, {key.dtype} and {value.dtype}")
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype, device=query.device))
    major = torch.cuda.get_device_capability()[0]
    is_dense = query.dim() == 4 and len(query) == len(key) and all(part.stride(-1) == 1 for part in (query, key, value))
    has_own_heads = is_dense and query.shape[1] == key.shape[1]
    takes_flash = is_dense and (has_own_heads or enable_gqa) and query.dtype in _HALF and major >= 8
    takes_flash = takes_flash and query.shape[-1] == value.shape[-1] <= _WIDEST_FLASH_HEAD
    if takes_flash and attn_mask is None and (switches.flash_sdp_enabled() or switches.cudnn_sdp_enabled()):
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    is_aligned = query.shape[-1] * query.itemsize % 16 == value.shape[-1] * value.itemsize % 16 == 0
    has_type = query.dtype is not torch.float64 and (major >= 8 or query.dtype is not torch.bfloat16)
    if has_own_heads and is_aligned and has_type and switches.mem_efficient_sdp_enabled():
        bias = None if attn_mask is None else _aligned(attn_mask).expand(*query.shape[:3], key.shape[2])
        trains = torch.is_grad_enabled() and any(part.requires_grad for part in (query, key, value))
        return aten._scaled_dot_product_efficient_attention(
            query, key, value, bias, trains, dropout_p, is_causal, scale=scale
        )[0]
    return aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _aligned(mask: Tensor) -> Tensor:
    """Return the mask with rows that begin at multiples of 8 values, which may take a copy."""
    length = mask.shape[-1]
    if mask.stride(-1) == 1 and all(stride % 8 == 0 for stride in mask.stride()[:-1]):
        return mask
    return torch.nn.functional.pad(mask, (0, 8 - length % 8))[..., :length]
