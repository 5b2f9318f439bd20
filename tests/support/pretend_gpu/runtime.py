"""Stands in for `torch.cuda`, and has gloo carry what would go over NCCL."""

import contextlib
import functools
import os
import sys
from types import SimpleNamespace

from tests.support.pretend_gpu import labels, waits

# isort: split
import torch
import torch._dynamo
import torch.distributed as dist

from tests.support.pretend_gpu.rules import CudaRules

_CARDS = 16
_MEMORY_BYTES = 80 * 2**30
gloo_groups = set()


def _always(answer):
    return lambda *args, **kwargs: answer


class Event:
    def __init__(self, *args, **kwargs):
        pass

    record = wait = _always(None)
    synchronize = waits.note
    query = _always(True)
    elapsed_time = _always(1.0)


class Stream(torch.Stream):
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, torch.device("cuda", labels.current_card()))

    def __init__(self, *args, **kwargs):
        pass

    wait_stream = wait_event = _always(None)
    synchronize = waits.note

    def record_event(self, event=None):
        return event or Event()


def _set_device(device):
    labels.set_card(device if isinstance(device, int) else torch.device(device).index)


def _replace_torch_cuda():
    card = SimpleNamespace(name="Pretend GPU", major=9, minor=0, total_memory=_MEMORY_BYTES, multi_processor_count=128)
    answers = {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        **dict.fromkeys(("init", "_lazy_init", "empty_cache", "reset_peak_memory_stats")),
        **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"), 1),
        "is_current_stream_capturing": False,
        "device_count": _CARDS,
        "get_device_name": card.name,
        "get_device_capability": (card.major, card.minor),
        "get_device_properties": card,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "memory_stats": {},
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    torch.cuda.set_device, torch.cuda.synchronize = _set_device, waits.note
    for name in ("current_device", "_exchange_device", "_maybe_exchange_device"):
        setattr(torch.cuda, name, lambda *args: labels.current_card())
    torch.cuda.Event, torch.cuda.Stream = Event, Stream
    for name in ("current_stream", "default_stream"):
        setattr(torch.cuda, name, lambda device=None: Stream())
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    # The CPU's kernels draw the random numbers, so the CPU's generator is every card's.
    torch.cuda.default_generators = (torch.default_generator,) * _CARDS
    torch.cuda.get_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _always(None)
    torch.cuda.nccl.version = _always((2, 28, 9))
    torch._C._cuda_getCurrentRawStream = _always(None)


def _let_storages_be_resized():
    """FSDP and Gemini free and refill tensors that way, and it passes the dispatcher by."""
    resize = torch.UntypedStorage.resize_

    def resize_on_host(storage, size):
        with labels.storage_on_host(storage):
            return resize(storage, size)

    torch.UntypedStorage.resize_ = resize_on_host


def _replace_nccl():
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init_over_gloo(backend, device_id=None, **settings):
        assert backend == "nccl", f"a job on GPUs asked for {backend}"
        init_process_group("gloo", **settings)

    def new_group_over_gloo(*args, backend=None, **settings):
        group = new_group(*args, **settings)
        if backend == "gloo":
            gloo_groups.add(group.group_name)
        return group

    dist.init_process_group, dist.new_group = init_over_gloo, new_group_over_gloo
    # DDP times its steps with CUDA's own events.
    dist.Logger.set_runtime_stats_and_log = _always(None)


def _deliver_messages_as_nccl_does():
    """NCCL delivers a message that nobody waits for, and lets one be waited for twice. Gloo does neither."""
    exchange, in_flight = dist.batch_isend_irecv, []

    def exchange_as_nccl(operations):
        works = exchange(operations)
        in_flight.extend(works)
        return [SimpleNamespace(wait=functools.cache(work.wait)) for work in works]

    dist.batch_isend_irecv = exchange_as_nccl


def _have_frameworks_take_gloo_for_nccl():
    if "colossalai" in sys.modules:
        sys.modules["colossalai.pipeline.p2p"]._check_for_nccl_hccl_backend = _always(True)
    if "deepspeed" in sys.modules:
        sys.modules["deepspeed.comm.torch"]._needs_cpu_staging = _always(False)
        sys.modules["deepspeed"].get_accelerator().available_memory = _always(_MEMORY_BYTES)


def install():
    """Before any framework is imported."""
    # The compiler lists torch's own functions once, and would trip over our stand-ins.
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    _replace_torch_cuda()
    _let_storages_be_resized()
    _replace_nccl()
    _deliver_messages_as_nccl_does()
    # So that `torch.tensor(..., device="cuda")` comes to the dispatcher as a copy from the host.
    torch._C._set_only_lift_cpu_tensors(True)


def enforce_rules():
    """In each rank, before it begins."""
    _have_frameworks_take_gloo_for_nccl()
    # The rules hold for one thread, so the backward pass has to stay on it.
    torch.autograd.set_multithreading_enabled(False)
    CudaRules(int(os.environ["LOCAL_RANK"]), gloo_groups).__enter__()
