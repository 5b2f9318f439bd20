"""Implements context parallelism.

Each rank holds one part of every sequence, and for attention the whole sequence for some heads. To a backend these
ranks are data-parallel ones, since each takes the mean loss of its own tokens.
"""

import torch.distributed as dist
from torch import Tensor

from launcher.worker.parallel.collectives import all_reduce, all_to_all, exchange


class ContextParallel:
    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        """Split sequences over `group`. Without one, this rank holds whole sequences."""
        self._group = group
        self.size = group.size() if group else 1
        self.rank = group.rank() if group else 0

    def to_own_heads(self, x: Tensor) -> Tensor:
        """Exchange [batch, own positions, heads, ...] for [batch, seq, own heads, ...]."""
        return self._swapped(x, split=2, joined=1)

    def to_own_positions(self, x: Tensor) -> Tensor:
        return self._swapped(x, split=1, joined=2)

    def _swapped(self, x: Tensor, split: int, joined: int) -> Tensor:
        if self._group is None:
            return x
        by_receiver = x.unflatten(split, (self.size, -1)).movedim(split, 0)
        by_sender = exchange(by_receiver, self._group, forward=all_to_all, backward=all_to_all)
        return by_sender.movedim(0, joined).flatten(joined, joined + 1)

    def summed(self, counts: Tensor) -> Tensor:
        return counts if self._group is None else all_reduce(counts, self._group)
