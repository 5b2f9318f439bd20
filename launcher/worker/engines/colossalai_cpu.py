"""Lets ColossalAI, which assumes a GPU, run on the CPU. It is never imported on a GPU."""

import contextlib
import functools
from typing import Any

import psutil
import torch
from colossalai.accelerator import CpuAccelerator, set_accelerator
from colossalai.legacy.utils import memory
from colossalai.pipeline import p2p
from colossalai.zero.gemini.chunk import Chunk, ChunkManager
from colossalai.zero.gemini.memory_tracer import SyncCudaMemoryMonitor

# Gemini moves chunks between two tiers. Here "cpu:0" plays the GPU and plain "cpu" the host.
_DEVICE = torch.device("cpu", 0)


class _NoStream:
    def wait_stream(self, other: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass


class _Accelerator(CpuAccelerator):  # type: ignore[misc]
    # ZeRO and Gemini refuse any other name.
    name = "cuda"

    def get_current_device(self) -> torch.device:
        return _DEVICE

    def device_count(self) -> int:
        return 1

    def Stream(self, *args: Any, **kwargs: Any) -> _NoStream:
        return _NoStream()

    current_stream = Stream

    def stream(self, stream: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def synchronize(self, device: Any = None) -> None:
        pass


class _DeviceTier:
    """Stands in for `_DEVICE` where Gemini looks at a device's type."""

    type = "cuda"

    def __eq__(self, other: object) -> bool:
        return other == _DEVICE


def _tier(device: Any) -> Any:
    return _DeviceTier() if device == _DEVICE else device


@functools.cache
def adapt_to_cpu() -> None:
    set_accelerator(_Accelerator())
    # ColossalAI asks torch about Huawei's backend, which torch does not know.
    p2p._check_for_nccl_hccl_backend = lambda group: False
    _measure_host_memory()
    _add_device_tier()


def _measure_host_memory() -> None:
    """Report host memory where automatic placement asks CUDA how much memory there is, and how much is in use."""
    memory.colo_device_memory_capacity = lambda device: psutil.virtual_memory().total
    SyncCudaMemoryMonitor.start = lambda monitor: None
    SyncCudaMemoryMonitor.finish = lambda monitor: psutil.Process().memory_info().rss


def _add_device_tier() -> None:
    create, shard_move, move_chunk = Chunk.__init__, Chunk.shard_move, ChunkManager.move_chunk

    def create_in_tier(chunk: Any, *args: Any, **kwargs: Any) -> None:
        create(chunk, *args, **kwargs)
        chunk.shard_device = _tier(chunk.shard_device)

    Chunk.__init__ = create_in_tier
    Chunk.shard_move = lambda chunk, device, *args, **kwargs: shard_move(chunk, _tier(device), *args, **kwargs)
    ChunkManager.move_chunk = lambda manager, chunk, device, *args, **kwargs: move_chunk(
        manager, chunk, _tier(device), *args, **kwargs
    )
