"""Batches of tokens. They are read, not mapped: mapped pages would count as the rank's memory, ever more of them."""

import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from launcher.data.locate import has_changed
from launcher.data.order import Blend, seed_from, shuffled
from launcher.job.spec import Job
from launcher.problems import Failure
from launcher.store.streams import PARTS, Stream


class Tokens:
    """One part of one token file."""

    def __init__(self, stream: Stream, part: str, run_folder: Path) -> None:
        self._span, self._dtype = stream.spans[PARTS.index(part)], np.dtype(stream.dtype)
        try:
            self._file = os.open(run_folder / self._span.file, os.O_RDONLY)
        except FileNotFoundError as error:
            raise Failure(f"The job's data {error.filename} is gone. Put it back, or resume with --data.") from None
        weakref.finalize(self, os.close, self._file)
        # A file that has shrunk fails the run now, and not at some later step.
        self.read(len(self) - 1, 1)

    def __len__(self) -> int:
        return self._span.stop - self._span.start

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        width = self._dtype.itemsize
        content = os.pread(self._file, count * width, (self._span.start + start) * width)
        if len(content) < count * width:
            left = os.fstat(self._file).st_size // width
            raise Failure(f"{self._span.file} has {left:,} tokens and had {self._span.stop:,} or more at launch.")
        return np.frombuffer(content, self._dtype).astype(np.int64)


def changed_file(stream: Stream) -> str | None:
    """A file of the stream that is not what it was at launch. Text was tokenized into the run folder, and stays."""
    for span, identity in zip(stream.spans, (stream.identity, stream.held_out_identity), strict=False):
        if identity and os.path.isabs(span.file) and has_changed(Path(span.file), stream.dtype, identity):
            return span.file
    return None


class Samples:
    """One part of the data as an endless numbered sequence of windows."""

    def __init__(self, job: Job, streams: Sequence[Stream], part: str, run_folder: Path) -> None:
        self._job, self._part = job, part
        self._streams = [stream for stream in streams if stream.has(part, job.seq)]
        self._blend = Blend([stream.weight for stream in self._streams])
        self._tokens = [Tokens(stream, part, run_folder) if stream.spans else None for stream in self._streams]

    def __bool__(self) -> bool:
        return bool(self._streams)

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
        window = tokens.read(start, job.seq + 1)
        # The check before launch only samples a very large file.
        if window.min() < 0 or window.max() >= job.vocab:
            stray = window.min() if window.min() < 0 else window.max()
            raise Failure(f"{self._streams[source].label} holds token id {stray}, outside --vocab {job.vocab}.")
        return window
