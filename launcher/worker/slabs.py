"""Describes where an engine keeps its fp32 master weights."""

from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """`length` values of this rank's tensor shard `name`, from `start` on, lie in a slab at `offset`."""

    name: str
    start: int
    length: int
    offset: int = 0


class Slab(NamedTuple):
    """A tensor of fp32 master weights, however the framework has packed them."""

    # The key under which the optimizer keeps the slab's moments.
    owner: Tensor
    values: Tensor
    pieces: list[Piece]
