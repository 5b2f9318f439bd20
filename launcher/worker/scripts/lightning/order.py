"""Finds the order in which Lightning's ranks read an epoch, so that other ranks can resume in the same order.

torch's RandomSampler and DistributedSampler both take one permutation from one seed. So that seed is the order.
"""

import copy
import sys
from collections.abc import Mapping
from typing import Any


def is_plain(loader: Any) -> bool:
    """Return whether the loader is torch's own, with batches of one size, and no state of its own."""
    data = sys.modules["torch.utils.data"]
    is_batched = isinstance(loader, data.DataLoader) and type(loader.batch_sampler) is data.BatchSampler
    return bool(is_batched and loader.batch_size and not hasattr(loader, "state_dict"))


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)


def order_of(loader: Any, epoch: int, at_iter: Mapping[str, Any], at_start: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return `shuffle` and `seed` for a DistributedSampler with this epoch's order, or None if there are none.

    The two states are those of the generators when the epoch's iterator was made, and before its first batch.
    """
    torch, sampler = sys.modules["torch"], loader.sampler
    data = torch.utils.data
    if type(sampler) is data.SequentialSampler:
        return {"shuffle": False, "seed": 0}
    if type(sampler) is data.DistributedSampler:
        return {"shuffle": sampler.shuffle, "seed": sampler.seed}
    if type(sampler) is not data.RandomSampler or sampler.generator or sampler.replacement or sampler._num_samples:
        return None
    # Workers are sent their samples as the iterator is made, and get a seed first unless they are already there.
    state = at_iter if loader.num_workers else at_start
    generator = torch.Generator().set_state(state["cpu"])
    draws = 2 if loader.num_workers and not (loader.persistent_workers and epoch) else 1
    seeds = [torch.empty((), dtype=torch.int64).random_(generator=generator).item() for _ in range(draws)]
    return {"shuffle": True, "seed": seeds[-1] - epoch}


def rearranged(loader: Any, batch: int, order: Mapping[str, Any] | None, rank: int, ranks: int) -> Any:
    """Return a copy of the loader with another micro-batch size, and in `order` if there is one."""
    data = sys.modules["torch.utils.data"]
    sampler = data.DistributedSampler(loader.dataset, ranks, rank, **order) if order else loader.sampler
    copied = copy.copy(loader)
    batches = data.BatchSampler(sampler, batch, loader.drop_last)
    vars(copied).update(sampler=sampler, batch_size=batch, batch_sampler=batches, _iterator=None)
    return copied
