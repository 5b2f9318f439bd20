"""Stands in for `torch.cuda` and `torch.accelerator`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from . import labels

# isort: split
import torch
from torch._subclasses import fake_tensor

from .ledger import LEDGER, contents_of

torch_c: Any = torch._C
# The kernels that we register last as long as this object does.
KERNELS = torch.library.Library("aten", "IMPL")


class Card(NamedTuple):
    name: str
    memory_bytes: int
    capability: tuple[int, int]
    on_node: int


def always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


class Event(torch.Event):
    def __new__(cls, *_: Any, **__: Any) -> Any:
        new: Any = super().__new__
        return new(cls, "cuda")

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    record = wait = synchronize = always(None)
    query = always(True)
    elapsed_time = always(1.0)


class Stream(torch.Stream):
    def __new__(cls, *_: Any, stream_id: int | None = None, **__: Any) -> Any:
        new: Any = super().__new__
        card = labels.current_card()
        if stream_id is None:
            return new(cls, torch.device("cuda", card))
        return new(cls, stream_id=stream_id, device_index=card, device_type=torch_c._autograd.DeviceType.CUDA.value)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    wait_stream = wait_event = synchronize = always(None)
    priority_range = staticmethod(always((0, -5)))
    cuda_stream = priority = 0

    def record_event(self, event: Any = None) -> Any:
        return event or Event()


@functools.cache
def _stream_on(card: int, stream_id: int) -> Stream:
    return Stream(stream_id=stream_id)


@contextlib.contextmanager
def _on_stream(stream: Any) -> Iterator[None]:
    before = labels.current_stream()
    if stream is not None:
        labels.set_stream(stream.stream_id)
    try:
        yield
    finally:
        labels.set_stream(before)


def _set_device(device: Any) -> None:
    index = device if isinstance(device, int) else torch.device(device).index
    if index is not None and index >= torch.cuda.device_count():
        raise RuntimeError(f"CUDA error: invalid device ordinal. A node has {torch.cuda.device_count()} GPUs.")
    if index is not None and index >= 0:
        labels.set_card(index)


def _memory_stats(*_: Any, **__: Any) -> dict[str, int]:
    stats = dict.fromkeys(("num_alloc_retries", "num_ooms"), 0)
    for name in ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes"):
        stats |= {f"{name}.all.current": LEDGER.live, f"{name}.all.peak": LEDGER.peak}
    return stats


def _functions(card: Card) -> dict[str, Any]:
    major, minor = card.capability
    properties = SimpleNamespace(name=card.name, major=major, minor=minor, total_memory=card.memory_bytes)
    vars(properties).update(multi_processor_count=128, warp_size=32, shared_memory_per_block=49152, gcnArchName="")
    vars(properties).update(memory_clock_rate=2_000_000, memory_bus_width=5120, uuid="GPU-0")
    answers = {
        **dict.fromkeys(("is_available", "is_initialized"), True),
        **dict.fromkeys(("init", "_lazy_init", "synchronize", "ipc_collect", "set_per_process_memory_fraction")),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_accumulated_memory_stats", "reset_max_memory_allocated")),
        **dict.fromkeys(("reset_max_memory_cached", "manual_seed", "manual_seed_all", "seed", "seed_all")),
        **dict.fromkeys(("utilization", "temperature", "power_draw"), 0),
        "memory_summary": "",
        "is_current_stream_capturing": False,
        "device_count": card.on_node,
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "get_device_properties": properties,
    }
    return {
        **{name: always(answer) for name, answer in answers.items()},
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_, **__: LEDGER.live),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda *_, **__: LEDGER.peak),
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), _current_card),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or major >= 8,
        "mem_get_info": lambda *_, **__: (max(0, card.memory_bytes - LEDGER.live), card.memory_bytes),
        "memory_stats": _memory_stats,
        "empty_cache": LEDGER.empty_cache,
        "set_device": _set_device,
        "current_stream": lambda *_, **__: _stream_on(labels.current_card(), labels.current_stream()),
        "default_stream": lambda *_, **__: _stream_on(labels.current_card(), 0),
        "set_stream": lambda stream: labels.set_stream(stream.stream_id),
        "stream": _on_stream,
        # The CPU's kernels draw the random numbers, so the CPU's generator is every card's.
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "set_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
    }


def _current_card(*_: Any) -> int:
    return int(labels.current_card())


def _replace_torch_cuda(card: Card) -> None:
    for name, function in _functions(card).items():
        # torch's compiler lists these functions, and objects if two of them are one and the same.
        own = _copy_of(function, name)
        for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
            if hasattr(module, name):
                setattr(module, name, own)
        if "memory" in name or name == "empty_cache":
            setattr(torch.accelerator, name, _copy_of(function, name))
    vars(torch.accelerator).update(set_device_index=_set_device, get_memory_info=torch.cuda.mem_get_info)
    vars(torch.accelerator).update(current_stream=_copy_of(torch.cuda.current_stream, "current_stream"))
    vars(torch.cuda).update(Event=Event, Stream=Stream, default_generators=(torch.default_generator,) * card.on_node)
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, always(None))
    vars(torch.cuda.nccl).update(version=always((2, 28, 9)))
    torch_c._cuda_getCurrentRawStream = always(0)


def _copy_of(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def copy(*given: Any, **named: Any) -> Any:
        return function(*given, **named)

    copy.__name__ = name
    return copy


def _let_storages_be_resized() -> None:
    """FSDP and Gemini free and refill tensors by resizing their storage, which bypasses the dispatcher."""
    resize = torch.UntypedStorage.resize_

    def resize_on_host(storage: Any, size: int) -> Any:
        card = storage.device.index if storage.device.type == "cuda" else labels.HOST
        if storage.device.type == "meta":
            return resize(storage, size)
        labels.label_storage(storage, labels.HOST)
        with torch_c._DisableTorchDispatch():
            resize(storage, size)
        labels.label_storage(storage, card)
        if contents := contents_of(storage):
            contents.resize(size, card != labels.HOST)
        return storage

    setattr(torch.UntypedStorage, "resize_", resize_on_host)  # noqa: B010


def _let_storages_be_copied() -> None:
    """`deepcopy` and `torch.load` copy storages, which would ask CUDA's own allocator for room."""

    def copy(storage: Any, device: Any) -> Any:
        as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return as_bytes.to(device, copy=True).untyped_storage()

    methods: dict[str, Callable[..., Any]] = {
        "clone": lambda storage: copy(storage, storage.device),
        "cpu": lambda storage: storage if storage.device.type == "cpu" else copy(storage, "cpu"),
        "to": lambda storage, device, **_: storage if storage.device == device else copy(storage, device),
    }
    for name, method in methods.items():
        setattr(torch.UntypedStorage, name, method)


def _let_tensors_be_printed() -> None:
    """Printing turns dispatch modes off, and DeepSpeed prints its parameters into debug messages."""
    show: Any = torch.Tensor.__repr__

    def shown(tensor: Any, **named: Any) -> str:
        if tensor.is_cuda:
            return f"tensor(..., size={tuple(tensor.shape)}, device='{tensor.device}', dtype={tensor.dtype})"
        return str(show(tensor, **named))

    torch.Tensor.__repr__ = shown  # type: ignore[method-assign,assignment]


def install(card: Card) -> None:
    """Replace torch's view of the GPUs. Call this before any framework is imported."""
    labels.register_cards()
    _replace_torch_cuda(card)
    _let_storages_be_resized()
    _let_storages_be_copied()
    _let_tensors_be_printed()
    # FSDP 1 calls this with dispatch modes turned off.
    KERNELS.impl("record_stream", always(None), "AutogradCUDA")
    # DTensor works out shapes on fake tensors, the first of which would start CUDA itself.
    vars(fake_tensor).update(init_gpu_context=always(None))
    # DDP times its steps with CUDA's own events.
    torch_c._distributed_c10d.Logger.set_runtime_stats_and_log = always(None)
    # With this, `torch.tensor(..., device="cuda")` comes to the dispatcher as a copy from the host.
    torch_c._set_only_lift_cpu_tensors(True)
