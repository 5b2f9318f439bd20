"""Batches of tokens."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from launcher.data.order import Blend, seed_from, shuffled
from launcher.data.tokens import Tokens
from launcher.job.spec import Job
from launcher.problems import Failure
from launcher.store.streams import Stream, streams_of


class Samples:
    """One part of the data as an endless numbered sequence of windows."""

    def __init__(self, job: Job, streams: Sequence[Stream], part: str, run_folder: Path) -> None:
        self._job, self._part = job, part
        self._streams = [stream for stream in streams_of(part, streams) if stream.has(part, job.seq)]
        self._blend = Blend([stream.weight for stream in self._streams])
        self._tokens = [Tokens(stream, part, run_folder) if stream.spans else None for stream in self._streams]

    def __bool__(self) -> bool:
        return bool(self._streams)

    def share(self, first: int, data_rank: int) -> NDArray[np.int64]:
        """A data rank's part of the global batch that starts at sample `first`: [accum, batch, seq / cp + 1]."""
        job = self._job
        count, length = job.accum * job.batch, job.seq // job.cp
        batch_rank, context_rank = divmod(data_rank, job.cp)
        start = first + batch_rank * count
        own = slice(context_rank * length, (context_rank + 1) * length + 1)
        windows = [self.window(sample)[own] for sample in range(start, start + count)]
        return np.stack(windows).reshape(job.accum, job.batch, -1)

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
        window = tokens.read(start, job.seq + 1)
        if stray := tokens.describe_stray(window, start, job.vocab):
            raise Failure(f"{stray}, outside --vocab {job.vocab}.")
        return window
