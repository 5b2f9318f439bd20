"""Makes ranks that are CPU processes quick. Never imported on a GPU."""

import contextlib
import os
import warnings
from typing import Any

import torch

_OPERATORS = (
    "mm",
    "addmm",
    "bmm",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)
# Registrations last only as long as their library object.
_libraries: list[Any] = []


def avoid_wakeup_preemption() -> None:
    """Gloo's network thread otherwise preempts the thread whose lock it then spins on, which triples its latency."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def speed_up_16_bit_math(precision: str) -> None:
    """Without native 16-bit instructions, torch falls back to loops that are ten times slower than fp32.

    Widening the inputs, computing in fp32 and rounding the result is what a GPU's matrix units do.
    """
    is_native = getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported", lambda: False)()
    # Older torch, as ColossalAI's own pins bring it, cannot wrap a kernel. It is only slower there.
    if is_native or _libraries or not hasattr(torch.library, "get_kernel"):
        return
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name in _OPERATORS:
            library.impl(name, _widened(name), "CPU", with_keyset=True)
    _libraries.append(library)


def _widened(name: str) -> Any:
    original = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = args[0].dtype
        if dtype not in (torch.bfloat16, torch.float16):
            return original.call_boxed(keys, *args, **kwargs)

        def widen(value: Any) -> Any:
            return value.float() if isinstance(value, torch.Tensor) else value

        result = original.call_boxed(keys, *map(widen, args), **{key: widen(value) for key, value in kwargs.items()})
        if isinstance(result, torch.Tensor):
            return result.to(dtype)
        if name.endswith("backward"):
            return tuple(gradient.to(dtype) for gradient in result)
        output, log_sum_exp = result
        return output.to(dtype), log_sum_exp

    return kernel
