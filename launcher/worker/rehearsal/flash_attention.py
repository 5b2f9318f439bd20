"""Stands in for the package flash-attn, which installs only where there is a GPU, with torch's own flash kernel."""

import importlib.machinery
import importlib.metadata
import sys
from collections.abc import Iterator
from typing import Any

from ..pretend_gpu.errors import BrokenRule, Unsupported

_PACKAGE = "flash_attn"
_VERSION = "2.8.3"
_FILES = {"METADATA": f"Name: flash-attn\nVersion: {_VERSION}\n", "top_level.txt": _PACKAGE}


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: Any) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: Any) -> Any:
        return path


class Finder:
    """Finds the stand-in under the package's name, and under the name of any module in it."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if name.partition(".")[0] != _PACKAGE:
            return None
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader, is_package=True)

    def create_module(self, _: Any) -> None:
        pass

    def exec_module(self, module: Any) -> None:
        vars(module).update(_FUNCTIONS, __version__=_VERSION, __getattr__=_lacking)

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        if (getattr(context, "name", None) or _PACKAGE).replace("-", "_") == _PACKAGE:
            yield _Distribution()


def _lacking(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*_: Any, **__: Any) -> None:
        raise Unsupported(f"flash_attn's {name} has no stand-in")

    return type(name, (), {"__init__": refuse})


def _attend(q: Any, k: Any, v: Any, dropout_p: float, causal: bool) -> Any:
    from ..pretend_gpu.values import note_made_up

    torch = sys.modules["torch"]
    if torch.cuda.get_device_capability() < (8, 0):
        raise BrokenRule("FlashAttention needs an Ampere GPU or a newer one")
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise BrokenRule(f"FlashAttention takes only fp16 and bf16, and got {q.dtype}")
    note_made_up("flash-attn, for which torch's flash kernel stood in. The job's own Python needs that package", "")
    by_head = [part.transpose(1, 2) for part in (q, k, v)]
    return torch.ops.aten._scaled_dot_product_flash_attention(*by_head, dropout_p, causal)[0].transpose(1, 2)


# transformers reads these two signatures, to learn which settings they take.
def _flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: Any = None,
    causal: bool = False,
    window_size: Any = None,
    softcap: float = 0.0,
    deterministic: bool = False,
    **_: Any,
) -> Any:
    return _attend(q, k, v, dropout_p, causal)


def _flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    dropout_p: float = 0.0,
    softmax_scale: Any = None,
    causal: bool = False,
    window_size: Any = None,
    softcap: float = 0.0,
    deterministic: bool = False,
    **_: Any,
) -> Any:
    from ..pretend_gpu.costs import SEQUENCES

    # The backward pass looks this up, to count the arithmetic of each sequence and not that of one long one.
    lengths = cu_seqlens_q.diff().tolist()
    SEQUENCES.setdefault(len(q), sum(length**2 for length in lengths) / max(1, len(q) ** 2))
    return _attend(q[None], k[None], v[None], dropout_p, causal)[0]


def _unpad_input(states: Any, mask: Any, *_: Any) -> tuple[Any, ...]:
    torch = sys.modules["torch"]
    lengths = mask.sum(dim=-1, dtype=torch.int32)
    places = mask.flatten().nonzero().flatten()
    ends = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return states.flatten(0, 1)[places], places, ends, int(lengths.max()), lengths


def _pad_input(states: Any, places: Any, batch: int, length: int) -> Any:
    padded = states.new_zeros(batch * length, *states.shape[1:])
    padded[places] = states
    return padded.unflatten(0, (batch, length))


_FUNCTIONS = {
    "flash_attn_func": _flash_attn_func,
    "flash_attn_varlen_func": _flash_attn_varlen_func,
    "flash_attn_qkvpacked_func": lambda qkv, *given, **named: _flash_attn_func(*qkv.unbind(2), *given, **named),
    "flash_attn_kvpacked_func": lambda q, kv, *given, **named: _flash_attn_func(q, *kv.unbind(2), *given, **named),
    "unpad_input": _unpad_input,
    "pad_input": _pad_input,
    "index_first_axis": lambda states, places: states[places],
}
