"""Makes each DataLoader yield its longest rows, and end as soon as the rehearsal has seen enough of it."""

import heapq
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ..pretend_gpu.ledger import LEDGER
from ..pretend_gpu.values import note_made_up

EVALUATED_BATCHES = 2
# Rows that have to be made one by one are searched only within these limits.
_MOST_ROWS = 20_000
_MOST_STREAMED_ROWS = 1000
_SEARCH_S = 2.0


def install(watch: Any) -> None:
    make_iterator = DataLoader._get_iterator

    def make_own_iterator(loader: Any) -> Any:
        # Workers would only fetch what nobody uses.
        workers, loader.num_workers = loader.num_workers, 0
        timeout, loader.timeout = loader.timeout, 0
        try:
            iterator: Any = make_iterator(loader)
        finally:
            loader.num_workers, loader.timeout = workers, timeout
        iterator._dataset_fetcher = _Fetcher(iterator._dataset_fetcher, loader, watch)
        return iterator

    setattr(DataLoader, "_get_iterator", make_own_iterator)  # noqa: B010
    # Persistent workers would keep the first iterator, whose fetcher has ended.
    setattr(DataLoader, "__iter__", make_own_iterator)  # noqa: B010


class _Fetcher:
    def __init__(self, fetcher: Any, loader: Any, watch: Any) -> None:
        self._fetcher, self._loader, self._watch = fetcher, loader, watch
        self._longest: list[Any] = []
        self._passes_seen = watch.forward_passes
        self._used_batches = 0
        self._trains = False
        self._began_after_training = watch.has_enough_steps

    def fetch(self, indices: Any) -> Any:
        self._end_if_seen_enough()
        if not (self._fetcher.auto_collation and _has_even_batches(self._loader.batch_sampler)):
            note_made_up("the longest batch: the loader makes its own batches, so its first ones were taken", "")
            batch = self._fetcher.fetch(indices)
        elif isinstance(self._loader.dataset, IterableDataset):
            batch = self._fetch_from_stream(len(indices))
        else:
            if len(self._longest) < len(indices):
                self._longest = _longest_of(_lengths(self._loader.dataset), len(indices))
            batch = self._fetcher.fetch(self._longest[-len(indices) :])
        if not self._watch.shapes and not self._watch.has_trained and LEDGER.stage != "evaluation":
            self._watch.shapes = _shapes_of(batch)
        return batch

    def _fetch_from_stream(self, count: int) -> Any:
        if not self._longest:
            rows = list(
                _for_a_while(itertools.islice(self._fetcher.dataset_iter, max(count, _MOST_STREAMED_ROWS)), count)
            )
            if not rows:
                raise StopIteration
            note_made_up(f"the longest rows of a stream, which were chosen from its first {len(rows):,}", "")
            self._longest = [rows[place] for place in _longest_of(dict(enumerate(map(_length, rows))), count)]
        # A collator may change the rows that it gets.
        return self._fetcher.collate_fn([row.copy() if isinstance(row, dict) else row for row in self._longest])

    def _end_if_seen_enough(self) -> None:
        watch = self._watch
        if watch.forward_passes == self._passes_seen:
            return
        self._passes_seen = watch.forward_passes
        if LEDGER.stage in ("forward", "between steps") and not (self._trains or watch.is_led):
            self._trains = watch.steps > 0 or LEDGER.stage == "forward" or watch.has_trained
            watch.open_training_loaders += self._trains
        if self._trains and watch.has_enough_steps and not self._began_after_training:
            watch.open_training_loaders -= 1
            raise StopIteration
        if self._trains or (watch.is_led and LEDGER.stage != "evaluation"):
            return
        self._used_batches += 1
        if self._used_batches >= EVALUATED_BATCHES:
            if not watch.is_led:
                watch.doubt = "It came after the rehearsal had cut an evaluation short, and made its results up."
            raise StopIteration


def _has_even_batches(sampler: Any) -> bool:
    """Return whether any rows may share a batch. A sampler of the script's own may fill batches by their tokens."""
    while hasattr(sampler, "batch_sampler"):
        sampler = sampler.batch_sampler
    return type(sampler).__iter__ is BatchSampler.__iter__


def _for_a_while(items: Iterable[Any], at_least: int) -> Iterator[Any]:
    deadline = time.monotonic() + _SEARCH_S
    for count, item in enumerate(items, 1):
        yield item
        if count >= at_least and time.monotonic() > deadline:
            return


def _lengths(dataset: Any) -> Mapping[int, int]:
    if lengths := _lengths_in_arrow(dataset):
        return lengths
    size = len(dataset)
    # A large prime visits the rows in an order that is spread out, however early the search ends.
    places = (turn * 2_147_483_647 % size for turn in range(min(size, _MOST_ROWS)))
    lengths = dict(_for_a_while(((place, _length(dataset[place])) for place in places), 1))
    if len(lengths) < size and len(set(lengths.values())) > 1:
        note_made_up(f"the longest rows, which were chosen from {len(lengths):,} of the {size:,}", "")
    return lengths


def _lengths_in_arrow(dataset: Any) -> dict[int, int] | None:
    """Return the lengths of the longest rows of one of Hugging Face's datasets, without decoding any row."""
    if not hasattr(dataset, "_indices") or dataset.format["type"] == "custom":
        return None
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as compute

    columns = [dataset.data.column(name) for name in dataset.format["columns"]]
    lists = [column for column in columns if hasattr(column.type, "value_type")]
    if not lists or not all(pa.types.is_primitive(column.type.value_type) for column in lists):
        return None
    lengths = np.sum([compute.list_value_length(column).fill_null(0).to_numpy() for column in lists], axis=0)
    if dataset._indices is not None:
        lengths = lengths[dataset._indices.column(0).to_numpy()]
    # The longest of the shorter rows is kept too, to have a batch padded.
    shorter = np.where(lengths < lengths.max(), lengths, -1).argmax()
    return {int(place): int(lengths[place]) for place in (*np.argsort(-lengths, kind="stable")[:_MOST_ROWS], shorter)}


def _length(row: Any) -> int:
    if hasattr(row, "shape"):
        return int(row.numel() if hasattr(row, "numel") else row.size)
    if isinstance(row, Mapping):
        return sum(map(_length, row.values()))
    if isinstance(row, list | tuple) and row and not (isinstance(row, list) and isinstance(row[0], int | float)):
        return sum(map(_length, row))
    if hasattr(row, "width"):
        return int(row.width * row.height)
    return len(row) if isinstance(row, str | list) else 1


def _longest_of(lengths: Mapping[int, int], count: int) -> list[int]:
    """Return the places of the longest rows, with the longest last.

    If those are all alike and others are shorter, one is a little shorter, since padding changes the kernels.
    """
    places = heapq.nlargest(count, lengths, key=lengths.__getitem__)
    places = list(itertools.islice(itertools.cycle(places), count))
    shorter = [place for place in lengths if lengths[place] < lengths[places[0]]]
    if shorter and count > 1 and lengths[places[-1]] == lengths[places[0]]:
        places[-1] = max(shorter, key=lengths.__getitem__)
    return places[::-1]


def _shapes_of(batch: Any) -> dict[str, list[int]]:
    if isinstance(batch, list | tuple):
        batch = {f"item {place}": part for place, part in enumerate(batch)}
    elif not isinstance(batch, Mapping):
        batch = {"batch": batch}
    return {str(name): list(part.shape) for name, part in batch.items() if getattr(part, "ndim", 0) > 1}
