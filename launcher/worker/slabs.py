"""Describes where an engine keeps its fp32 master weights."""

from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """Places `length` values of this rank's tensor shard `name`, from `start` on, at `offset` in a slab."""

    name: str
    start: int
    length: int
    offset: int = 0


class Slab(NamedTuple):
    """Holds a tensor of fp32 master weights, however the framework has packed them."""

    # The key under which the optimizer keeps the slab's moments.
    owner: Tensor
    values: Tensor
    pieces: list[Piece]
