"""Stands in for the other ranks. Each is taken to send what this one sends.

A pipeline's stages differ, so one rank of each is rehearsed, and `mailbox.py` carries the messages between those.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from .costs import WORK
from .cuda import always
from .ledger import LEDGER, adopt
from .mailbox import Mailbox
from .rules import Call, group_of, tensors_in, torch_c
from .values import is_hollow, is_made_up, spoil

c10d: Any = distributed_c10d
_NCCL, _GLOO = "pretend_nccl", "pretend_gloo"
_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "alltoall": "all_to_all",
}
_mailbox: Mailbox


def install(mailbox: Mailbox) -> None:
    global _mailbox
    _mailbox = mailbox
    for name, devices in ((_NCCL, ["cuda"]), (_GLOO, ["cpu", "cuda"])):
        dist.Backend.register_backend(name, _new_backend, extended_api=True, devices=devices)
    get_backend = c10d.get_backend
    replacements = {
        "init_process_group": _init_process_group(c10d.init_process_group),
        "new_group": _new_group(c10d.new_group),
        "get_backend": lambda group=None: dist.Backend(get_backend(group).removeprefix("pretend_")),
        "is_nccl_available": always(True),
        "monitored_barrier": always(None),
        "isend": _isend,
        "irecv": _irecv,
        "send": lambda *given, **named: _isend(*given, **named).wait(),
        "recv": lambda *given, **named: _irecv(*given, **named).wait(),
        "batch_isend_irecv": lambda batch: [one.op(one.tensor, one.peer, one.group) for one in batch],
    }
    for module in (dist, c10d, torch.distributed.device_mesh):
        vars(module).update({name: new for name, new in replacements.items() if hasattr(module, name)})


def _new_backend(options: Any, _: Any) -> Any:
    return torch_c._distributed_c10d.FakeProcessGroup._create_internal(options.group_rank, options.group_size)


def _pretend(backend: Any) -> str:
    return _NCCL if str(backend).lower() in ("nccl", "cuda:nccl", "none") else _GLOO


def _init_process_group(start: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(start)
    def start_alone(backend: Any = None, *_: Any, **__: Any) -> None:
        # Without a backend, older versions of torch make a group for both kinds of tensor.
        kind = _GLOO if backend is None else _pretend(backend)
        start(
            kind,
            store=torch_c._distributed_c10d.HashStore(),
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
        )

    return start_alone


def _new_group(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_alone(*given: Any, **named: Any) -> Any:
        asked = inspect.signature(make).bind(*given, **named).arguments
        backend = asked.get("backend")
        return make(asked.get("ranks"), backend=backend and _pretend(backend))

    return make_alone


class _Transfer(dist.Work):
    def __init__(self, finish: Callable[[], Any]) -> None:
        super().__init__()
        self._finish = functools.cache(finish)

    def wait(self, *_: Any, **__: Any) -> Any:
        return self._finish()

    def is_completed(self) -> bool:
        return True


def _peer(rank: int | None, group: Any, rank_in_group: int | None) -> int:
    if rank is None:
        return int(c10d.get_global_rank(group or dist.group.WORLD, rank_in_group))
    return rank


def _isend(tensor: Tensor, dst: Any = None, group: Any = None, tag: int = 0, group_dst: Any = None) -> _Transfer:
    peer = _peer(dst, group, group_dst)
    _count("send", (dist.get_rank(), peer), tensor.nbytes)
    _mailbox.post(f"to-{peer}", tensor, [peer])
    return _Transfer(always(None))


def _irecv(tensor: Tensor, src: Any = None, group: Any = None, tag: int = 0, group_src: Any = None) -> _Transfer:
    peer = _peer(src, group, group_src)
    collect = _mailbox.expect(f"to-{dist.get_rank()}", peer)

    def finish() -> int:
        collect(tensor)
        return peer

    return _Transfer(finish)


@functools.cache
def _kind_of(name: str) -> str:
    return next((kind for start, kind in _KINDS.items() if name.startswith(start)), name)


@functools.cache
def _ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


@functools.cache
def _nodes_among(ranks: tuple[int, ...]) -> int:
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    return len({rank // per_node for rank in ranks})


def _count(kind: str, ranks: tuple[int, ...], size: int) -> None:
    if len(ranks) > 1:
        key = f"{kind} {len(ranks)} {_nodes_among(ranks)}"
        WORK[f"messages {key}"] += 1
        WORK[f"message_bytes {key}"] += size


def communicate(call: Call, on_host: Callable[[Callable[..., None]], None]) -> Any:
    """Answer a collective. `on_host` runs a function while the call's tensors have their labels off."""
    name, group = call.operator.name.strip("_"), group_of(call)
    kind = _kind_of(name)
    outputs = tensors_in(call.args[:1])
    inputs = tensors_in(call.args[1:2]) or outputs
    ranks = _ranks_of(group)
    if call.on_gpu and name != "barrier":
        size = max(sum(tensor.nbytes for tensor in side) for side in (outputs, inputs))
        _count(kind if kind in _KINDS.values() else "all_gather", ranks, size)
    if kind == "broadcast":
        on_host(lambda *_, **__: _broadcast(outputs[0], ranks, ranks[call.argument("root_rank")]))
    elif any(map(is_hollow, call.tensors)):
        for tensor in outputs:
            spoil(tensor)
            if kind == "all_gather" and LEDGER.note_phase() in ("forward", "backward"):
                contents = adopt(tensor, call.on_gpu != [])
                contents.count_as(contents.part or "gathered")
    elif name != "barrier":
        is_sum = kind in ("all_reduce", "reduce", "reduce_scatter") and _is_sum(call)
        on_host(lambda *_, **__: _exchange(kind, outputs, inputs, group, is_sum))
        for tensor in outputs if any(map(is_made_up, inputs)) else ():
            adopt(tensor, tensor.is_cuda).is_made_up = True
    # DDP's reducer takes its buckets from the future.
    future: Any = torch.futures.Future()
    future.set_result(outputs if kind == "all_reduce" else [])
    work = torch_c._distributed_c10d._create_work_from_future(future).boxed()
    return (call.args[0], work) if len(call.operator.function._schema.returns) == 2 else work


def _is_sum(call: Call) -> bool:
    return bool(call.argument("reduce_op").op() == int(c10d.ReduceOp.SUM))


def _broadcast(tensor: Tensor, ranks: tuple[int, ...], root: int) -> None:
    topic = f"all-{hash(ranks)}"
    if root == dist.get_rank():
        _mailbox.post(topic, tensor, ranks)
    elif _mailbox.is_rehearsed(root):
        _mailbox.expect(topic, root)(tensor)


def _exchange(kind: str, outputs: list[Tensor], inputs: list[Tensor], group: Any, is_sum: bool) -> None:
    if kind in ("all_reduce", "reduce"):
        for tensor in outputs:
            if is_sum and tensor.dtype is not torch.bool:
                tensor.mul_(group.size())
        return
    if not outputs:
        return
    if len(inputs) == group.size() * len(outputs) and len(inputs) > 1:
        inputs = inputs[group.rank() :: group.size()]
    for place, output in enumerate(outputs):
        sent = inputs[place % len(inputs)].reshape(-1)
        if kind in ("reduce_scatter", "all_to_all") and len(sent) >= group.size() and len(outputs) == len(inputs):
            sent = sent.chunk(group.size())[group.rank()] if len(sent) % group.size() == 0 else sent
        if len(sent):
            received = sent.repeat(-(-output.numel() // len(sent)))[: output.numel()].view(output.shape)
            output.copy_(received * group.size() if is_sum else received)
