"""Defines the operations of a proxy, and collects one rank's iteration as a list of them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from launcher.layout import Axis

POINT_TO_POINT = ("send", "recv")
# These need no second buffer for their result.
IN_PLACE = (*POINT_TO_POINT, "all_reduce")
MESSAGES = ("send", "recv", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")


class Group(NamedTuple):
    label: str
    ranks: range


class Op(NamedTuple):
    # compute, wait, or one of MESSAGES.
    kind: str
    # The values that this rank passes in, and the bytes of each.
    values: int = 0
    width: int = 4
    # For a send or a receive, only the peer.
    group: Group = Group("", range(0))
    # A message with a handle does not block, until a wait for that handle.
    handle: str = ""
    seconds: float = 0.0

    @property
    def bytes(self) -> int:
        return self.values * self.width

    @property
    def values_out(self) -> int:
        ranks = len(self.group.ranks)
        if self.kind == "all_gather":
            return self.values * ranks
        if self.kind == "reduce_scatter":
            return self.values // ranks
        return self.values


class Program:
    """Collects operations, shrinking sizes and times by `scale`."""

    def __init__(self, scale: float) -> None:
        self.ops: list[Op] = []
        self._scale = scale

    def compute(self, microseconds: float) -> None:
        self.ops.append(Op("compute", seconds=microseconds * self._scale / 1e6))

    def wait(self, handle: str) -> None:
        self.ops.append(Op("wait", handle=handle))

    def message(self, kind: str, values: float, group: Group, handle: str = "", width: int = 4) -> None:
        """Add a message. For a reduce-scatter or an all-to-all, `values` is each peer's share."""
        shares = len(group.ranks) if kind in ("reduce_scatter", "all_to_all") else 1
        self.ops.append(Op(kind, max(1, round(values * self._scale)) * shares, width, group, handle))


def peer(label: str, rank: int) -> Group:
    return Group(label, range(rank, rank + 1))


def strided(label: str, rank: int, stride: int, size: int) -> Group:
    """Return the group of `rank`, when all ranks are divided into groups of `size` ranks that lie `stride` apart."""
    return Group(label, Axis(size, stride).group_of(rank))


def tally(ops: Sequence[Op]) -> dict[str, Any]:
    counts = {kind: {"count": 0, "bytes": 0} for kind in MESSAGES}
    for op in ops:
        if op.kind in counts:
            counts[op.kind]["count"] += 1
            counts[op.kind]["bytes"] += op.bytes
    return {"compute_s": round(sum(op.seconds for op in ops), 9), "ops": counts}


def buffer_key(op: Op) -> tuple[object, ...]:
    """Return a key under which messages share their buffers. They can, since nothing reads what a proxy sends."""
    return op.kind, op.values, op.width, len(op.group.ranks)


def buffer_bytes(ops: Iterable[Op]) -> int:
    distinct = {buffer_key(op): op for op in ops if op.kind in MESSAGES}
    given = sum(op.bytes for op in distinct.values())
    results = sum(op.values_out * op.width for op in distinct.values() if op.kind not in IN_PLACE)
    return given + results
