"""Sets a process up to run a job at full size on hollow tensors."""

import threading
from typing import Any

import torch
from torch import Tensor

from . import attention, cuda, labels, world
from .hollow import HollowGpu
from .mailbox import Mailbox
from .rules import has_kernel
from .values import is_hollow, is_made_up, note_made_up

_KIB = 2**10
# A CPU build would take these operators apart, and so make tensors that a GPU does not.
_FUSED_ON_GPUS = ("silu_backward", "mish_backward", "_fused_rms_norm")


def install_hollow_gpu(card: cuda.Card, own_card: int, mailbox: Mailbox) -> HollowGpu:
    cuda.install(card)
    # Libraries ask this before they use flash-attn.
    torch.version.cuda = torch.version.cuda or "13.0"
    labels.reserve_large_blocks_only()
    world.install(mailbox)
    cuda.KERNELS.impl("scaled_dot_product_attention", attention.attend, "AutogradCUDA")
    for name in _FUSED_ON_GPUS:
        # The dispatch mode answers first, so this kernel only has to exist.
        if not has_kernel(getattr(torch.ops.aten, name).default, "CUDA"):
            cuda.KERNELS.impl(name, cuda.always(None), "CUDA")
    _note_lists_of_made_up_values()
    # These sizes are torch's defaults for cuBLAS.
    gpu = HollowGpu(own_card, 32768 * _KIB if card.capability >= (9, 0) else 8320 * _KIB)
    _start_in_new_threads(gpu)
    gpu.start()
    return gpu


def _note_lists_of_made_up_values() -> None:
    to_list = Tensor.tolist

    def listed(tensor: Tensor) -> Any:
        if type(tensor) is Tensor and (is_hollow(tensor) or is_made_up(tensor)):
            note_made_up("a number that was read from a tensor")
        return to_list(tensor.cpu() if tensor.is_cuda else tensor)

    Tensor.tolist = listed  # type: ignore[method-assign,assignment]


def _start_in_new_threads(gpu: HollowGpu) -> None:
    begin = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def begin_with_gpu(thread: threading.Thread) -> None:
        torch.autograd.set_multithreading_enabled(False)
        torch._C._push_on_torch_dispatch_stack(gpu)
        try:
            begin(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = begin_with_gpu  # type: ignore[attr-defined]
