"""Batches of tokens, read from memory-mapped files."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.order import Blend, seed_from, shuffled
from launcher.data.streams import PARTS, Stream
from launcher.job.problems import Failure
from launcher.job.spec import Job


class Samples:
    """One part of the data as an endless numbered sequence of windows."""

    def __init__(self, job: Job, streams: Sequence[Stream], part: str, run_folder: Path) -> None:
        self._job, self._part = job, part
        self._streams = [stream for stream in streams if stream.has(part, job.seq)]
        self._blend = Blend([stream.weight for stream in self._streams])
        self._tokens = [self._map(stream, run_folder) for stream in self._streams]

    def __bool__(self) -> bool:
        return bool(self._streams)

    def _map(self, stream: Stream, run_folder: Path) -> NDArray[Any] | None:
        if not stream.spans:
            return None
        span = stream.spans[PARTS.index(self._part)]
        tokens = np.memmap(run_folder / span.file, stream.dtype, "r")
        if len(tokens) < span.stop:
            raise Failure(f"{span.file} has {len(tokens):,} tokens and had {span.stop:,} or more at launch.")
        return tokens[span.start : span.stop]

    def share(self, first: int, data_rank: int) -> NDArray[np.int64]:
        """A data-parallel rank's part of the global batch that starts at sample `first`: [accum, batch, seq + 1]."""
        job = self._job
        count = job.accum * job.batch
        start = first + data_rank * count
        return np.stack([self.window(sample) for sample in range(start, start + count)]).reshape(
            job.accum, job.batch, -1
        )

    def read_ahead(self, first: int, data_rank: int) -> Iterator[NDArray[np.int64]]:
        """One share after another. Each is read while the one before it trains, which hides a slow file server."""
        with ThreadPoolExecutor(1) as reader:
            upcoming = reader.submit(self.share, first, data_rank)
            while True:
                first += self._job.global_batch
                due, upcoming = upcoming, reader.submit(self.share, first, data_rank)
                yield due.result()

    def window(self, sample: int) -> NDArray[np.int64]:
        job = self._job
        source, drawn = self._blend.locate(sample)
        tokens = self._tokens[source]
        if tokens is None:
            raw = np.random.PCG64(seed_from(job.seed, self._part, source, drawn)).random_raw(job.seq + 1)
            return (raw % np.uint64(job.vocab)).astype(np.int64)
        count = (len(tokens) - 1) // job.seq
        epoch, position = divmod(drawn, count)
        start = shuffled(position, count, seed_from(job.seed, self._part, source, epoch)) * job.seq
        window = np.array(tokens[start : start + job.seq + 1], np.int64)
        # The check before launch only samples a very large file.
        if window.min() < 0 or window.max() >= job.vocab:
            stray = window.min() if window.min() < 0 else window.max()
            raise Failure(f"{self._streams[source].label} holds token id {stray}, outside --vocab {job.vocab}.")
        return window
