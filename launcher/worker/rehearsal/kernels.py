"""Skips the kernels that libraries launch without torch. Their callers allocate, so no memory is missed."""

from typing import Any

import torch

from ..pretend_gpu import labels
from ..pretend_gpu.costs import WORK
from ..pretend_gpu.cuda import always
from ..pretend_gpu.ledger import LEDGER
from ..pretend_gpu.rules import tensors_in
from ..pretend_gpu.shapes import layout_of
from ..pretend_gpu.values import new_tensor, note_made_up, spoil


class _Library:
    """Stands in for a native library, whose functions all do nothing."""

    compiled_with_cuda = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def launch(*given: Any, **named: Any) -> int:
            _skip_kernel(tensors_in((*given, *named.values())))
            return 0

        return launch


def _skip_kernel(tensors: list[Any]) -> None:
    with torch._C.DisableTorchFunction():
        for tensor in tensors:
            if tensor.is_floating_point():
                spoil(tensor)
            if tensor.is_cuda:
                WORK["traffic_bytes"] += tensor.nbytes
            elif LEDGER.stage == "optimizer":
                WORK["host_bytes"] += 2 * tensor.nbytes


def adapt_triton(module: Any, _: Any) -> None:
    def launch(kernel: Any, *given: Any, **named: Any) -> None:
        note_made_up("the results of Triton's kernels, which were not run", "")
        WORK["kernels"] += 1
        _skip_kernel(tensors_in((*given, *named.values())))

    module.JITFunction.run = launch


def adapt_triton_tuner(module: Any, _: Any) -> None:
    module.Autotuner.run = lambda tuner, *given, **named: tuner.fn.run(*given, **named)


def adapt_bitsandbytes_search(module: Any, _: Any) -> None:
    """Keep bitsandbytes from loading its CUDA library."""
    module.get_cuda_specs = always(None)


def adapt_bitsandbytes_library(module: Any, _: Any) -> None:
    module.lib = _Library()


def adapt_bitsandbytes(module: Any, rehearsal: Any) -> None:
    def pointer(tensor: Any) -> None:
        if tensor is not None and tensor.numel() > 256:
            WORK["traffic_bytes"] += tensor.nbytes
            spoil(tensor)

    def paged(*shape: int, dtype: Any = torch.float32, device: Any = None) -> Any:
        # Paged state is outside torch's allocator, and the driver moves it to the host when the GPU is full.
        rehearsal.watch.not_rehearsed.add("paged optimizer state, which is counted on the host and not on the GPU")
        with torch._C._DisableTorchDispatch():
            tensor: Any = new_tensor(layout_of(torch.empty(shape, dtype=dtype, device="meta")), labels.HOST)
        tensor.is_paged, tensor.page_deviceid = True, device.index
        return tensor

    module.get_ptr, module.get_paged = pointer, paged


def adapt_deepspeed_builder(module: Any, _: Any) -> None:
    module.OpBuilder.load = lambda *_, **__: _Library()
    module.installed_cuda_version = always((13, 0))


def adapt_deepspeed_accelerator(module: Any, _: Any) -> None:
    accelerator = module.CUDA_Accelerator
    accelerator.available_memory = lambda *_, **__: torch.cuda.mem_get_info()[0]
    accelerator._init_pynvml = always(None)
    accelerator.is_triton_supported = always(False)


def adapt_colossalai(module: Any, _: Any) -> None:
    module._check_for_nccl_hccl_backend = always(True)


def adapt_colossalai_shapes(module: Any, _: Any) -> None:
    """Take back the meta kernels with which ColossalAI replaces torch's own. That of LayerNorm has wrong shapes."""
    module.meta_lib._destroy()
