"""Makes each DataLoader yield its longest rows, and end as soon as the rehearsal has seen enough of it."""

import contextlib
import heapq
import itertools
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ..pretend_gpu.ledger import LEDGER
from ..pretend_gpu.values import note_made_up

STEPS = 2
EVALUATED_BATCHES = 2
_LEAST_KEPT_BYTES = 2**14
# Rows that have to be made one by one are searched only within these limits.
_MOST_ROWS = 20_000
_MOST_STREAMED_ROWS = 1000
_SEARCH_S = 2.0
_SAMPLERS_OF_EVERY_ROW = (
    *("SequentialSampler", "RandomSampler", "SeedableRandomSampler", "DistributedSampler", "LengthGroupedSampler"),
)
workers: Any = torch.utils.data._utils.worker


def install(watch: Any) -> None:
    make_iterator = DataLoader._get_iterator

    def make_own_iterator(loader: Any) -> Any:
        worker = _Worker(loader)
        # Workers would only fetch what nobody uses.
        own = {name: vars(loader)[name] for name in ("num_workers", "timeout")}
        vars(loader).update(dict.fromkeys(own, 0))
        try:
            with worker.at_work():
                if own["num_workers"] and loader.worker_init_fn:
                    loader.worker_init_fn(0)
                iterator: Any = make_iterator(loader)
        finally:
            vars(loader).update(own)
        iterator._dataset_fetcher = _Fetcher(iterator._dataset_fetcher, loader, worker, _Ending(loader, watch), watch)
        return iterator

    setattr(DataLoader, "_get_iterator", make_own_iterator)  # noqa: B010
    # Persistent workers would keep the first iterator, whose fetcher has ended.
    setattr(DataLoader, "__iter__", make_own_iterator)  # noqa: B010


class _Worker:
    """Lets a dataset see itself in the loader's first worker, if the loader has any."""

    def __init__(self, loader: Any) -> None:
        self._info = None
        if loader.num_workers:
            self._info = workers.WorkerInfo(id=0, num_workers=loader.num_workers, seed=0, dataset=loader.dataset)

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        before, workers._worker_info = workers._worker_info, self._info
        try:
            yield
        finally:
            workers._worker_info = before


class _Fetcher:
    def __init__(self, fetcher: Any, loader: Any, worker: _Worker, ending: "_Ending", watch: Any) -> None:
        self._fetcher, self._loader, self._worker, self._ending, self._watch = fetcher, loader, worker, ending, watch
        # Within a worker, torch's collator would put the batch into shared memory.
        self._collate, fetcher.collate_fn = fetcher.collate_fn, lambda rows: rows
        self._longest: list[Any] = []

    def fetch(self, indices: Any) -> Any:
        self._ending.end_if_seen_enough()
        with self._worker.at_work():
            rows = self._rows(indices)
        batch = self._collate(rows)
        if not self._watch.shapes and not self._watch.has_trained and LEDGER.stage != "evaluation":
            self._watch.shapes = _shapes_of(batch)
        return batch

    def _rows(self, indices: Any) -> Any:
        batcher = self._loader.batch_sampler
        while hasattr(batcher, "batch_sampler"):
            batcher = batcher.batch_sampler
        # A batch sampler of the script's own may fill its batches by their tokens.
        if getattr(type(batcher), "__iter__", None) is not BatchSampler.__iter__:
            note_made_up("the longest batch: the loader makes its own batches, so its first ones were taken", "")
            return self._fetcher.fetch(indices)
        if isinstance(self._loader.dataset, IterableDataset):
            return self._rows_of_stream(len(indices))
        if len(self._longest) < len(indices):
            self._longest = _longest_of(_lengths(self._loader.dataset, batcher.sampler), len(indices))
        return self._fetcher.fetch(self._longest[-len(indices) :])

    def _rows_of_stream(self, count: int) -> list[Any]:
        if not self._longest:
            first = itertools.islice(self._fetcher.dataset_iter, max(count, _MOST_STREAMED_ROWS))
            rows = list(_for_a_while(first, count))
            if not rows:
                raise StopIteration
            note_made_up(f"the longest rows of a stream, which were chosen from its first {len(rows):,}", "")
            self._longest = [rows[place] for place in _longest_of(dict(enumerate(map(_length, rows))), count)]
        # A collator may change the rows that it gets.
        return [row.copy() if isinstance(row, dict) else row for row in self._longest]


class _Ending:
    """Ends a loader that feeds training after the last rehearsed step, and any other after two batches."""

    def __init__(self, loader: Any, watch: Any) -> None:
        self._loader, self._watch = loader, watch
        self._passes_seen = watch.forward_passes
        self._trains = False
        self._batches = 0
        self._began_after_training = watch.has_enough_steps
        self._live_after_batches: list[int] = []

    def end_if_seen_enough(self) -> None:
        watch = self._watch
        self._batches += 1
        if watch.forward_passes == self._passes_seen:
            return
        self._passes_seen = watch.forward_passes
        if not (self._trains or watch.is_led) and LEDGER.stage in ("forward", "between steps"):
            self._trains = watch.has_training_loader = True
        if self._trains and watch.has_enough_steps and not self._began_after_training:
            # A third step tells results that pile up from those that are kept for one step more.
            if watch.loop_steps == STEPS and watch.bytes_kept_per_step() >= _LEAST_KEPT_BYTES:
                watch.has_extra_step = True
                return
            self._note_cut()
            raise StopIteration
        if self._trains or (watch.is_led and LEDGER.stage != "evaluation"):
            return
        self._live_after_batches.append(LEDGER.live)
        if len(self._live_after_batches) >= EVALUATED_BATCHES:
            if not watch.counts_predictions:
                self._count_the_rest()
            raise StopIteration

    def _batches_left(self) -> int | None:
        try:
            return len(self._loader) - (self._batches - 1)
        except TypeError:
            return None

    def _note_cut(self) -> None:
        watch, left = self._watch, self._batches_left()
        watch.has_cut_training = watch.has_cut_loop = True
        if (kept := watch.bytes_kept_per_step()) >= _LEAST_KEPT_BYTES:
            watch.pile = kept, left and left * watch.loop_steps // max(1, self._batches - 1)

    def _count_the_rest(self) -> None:
        """Count what the other batches would leave on the GPU, if each leaves as much as the last one has."""
        if not self._watch.is_led:
            self._watch.doubt = "It came after the rehearsal had cut an evaluation short, and made its results up."
        growth = self._live_after_batches[-1] - self._live_after_batches[-2]
        left = self._batches_left()
        if left is None:
            self._watch.not_rehearsed.add("what piles up over a streamed evaluation, after its first two batches")
            return
        if left > 0:
            self._watch.not_rehearsed.add("what is done with the results of an evaluation's later batches")
        if growth > 0 and left > 0:
            LEDGER.pass_through(growth * left, "evaluation")


def _for_a_while(items: Iterable[Any], at_least: int) -> Iterator[Any]:
    deadline = time.monotonic() + _SEARCH_S
    for count, item in enumerate(items, 1):
        yield item
        if count >= at_least and time.monotonic() > deadline:
            return


def _lengths(dataset: Any, sampler: Any) -> Mapping[Any, int]:
    if type(sampler).__name__ not in _SAMPLERS_OF_EVERY_ROW:
        places: Iterable[Any] = itertools.islice(sampler, _MOST_ROWS)
        size = len(sampler) if isinstance(sampler, Sized) else _MOST_ROWS
    elif lengths := _lengths_in_arrow(dataset):
        return lengths
    else:
        size = len(dataset)
        # A large prime visits the rows in an order that is spread out, however early the search ends.
        places = (turn * 2_147_483_647 % size for turn in range(min(size, _MOST_ROWS)))
    found = list(_for_a_while(((place, _length(dataset[place])) for place in places), 1))
    if len(found) < size and len({length for _, length in found}) > 1:
        note_made_up(f"the longest rows, which were chosen from {len(found):,} of the {size:,}", "")
    return dict(found)


def _lengths_in_arrow(dataset: Any) -> dict[int, int] | None:
    """Return the lengths of the longest rows of one of Hugging Face's datasets, without decoding any row."""
    kind = getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", ())
    if not isinstance(dataset, kind) or dataset.format["type"] == "custom":
        return None
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as compute

    names = dataset.format["columns"]
    columns = [dataset.data.column(name) for name in names]
    # Until it is tokenized, a row is as long as its text. An image or a sound is a struct.
    if not any(name.endswith("_ids") for name in names) or any(pa.types.is_struct(one.type) for one in columns):
        return None
    lists = [column for column in columns if pa.types.is_primitive(getattr(column.type, "value_type", pa.string()))]
    if not lists:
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
