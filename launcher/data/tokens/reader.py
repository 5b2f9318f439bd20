"""Reads tokens by their position. They are read, not mapped: mapped pages would count as the rank's memory."""

import bisect
import functools
import itertools
import math
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from launcher.data.tokens import shard_list
from launcher.data.tokens.fingerprints import SAMPLED_BYTES, begins_as_before, has_changed
from launcher.data.tokens.shard_list import Shard, read_shard_list
from launcher.job.values import is_store_url
from launcher.problems import Failure
from launcher.store.objects import Bucket, ObjectGone, patiently
from launcher.store.run.streams import PARTS, Span, Stream

MOST_OPEN_SHARDS = 64


def _open(path: Path | str) -> int:
    try:
        return os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        raise Failure(f"The job's data {path} is gone. Put it back, or resume with --data.") from None


class _OneFile:
    """Reads tokens from one file. The file stays open, so that replacing it cannot affect the job."""

    def __init__(self, span: Span, dtype: str, run_folder: Path) -> None:
        self._span, self._dtype = span, np.dtype(dtype)
        self._file = _open(run_folder / span.file)
        weakref.finalize(self, os.close, self._file)
        # A file that has shrunk fails the run now, and not at some later step.
        self.read(span.stop - 1, 1)

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        width = self._dtype.itemsize
        content = os.pread(self._file, count * width, start * width)
        if len(content) < count * width:
            left = os.fstat(self._file).st_size // width
            raise Failure(f"{self._span.file} has {left:,} tokens and had {self._span.stop:,} or more at launch.")
        return np.frombuffer(content, self._dtype).astype(np.int64)

    def file_at(self, position: int) -> str | None:
        return None


class _OpenShards:
    """Keeps open the shards that this process read last. Training reads on one thread, and validation on another."""

    def __init__(self) -> None:
        self._descriptors: dict[Shard, int] = {}
        self._lock = threading.Lock()

    def read(self, shard: Shard, start: int, count: int) -> NDArray[np.int64]:
        width = np.dtype(shard.dtype).itemsize
        with self._lock:
            descriptor = self._descriptors.pop(shard) if shard in self._descriptors else self._open(shard, width)
            self._descriptors[shard] = descriptor
            content = os.pread(descriptor, count * width, shard.offset + start * width)
        if len(content) < count * width:
            raise _changed(shard)
        return np.frombuffer(content, shard.dtype).astype(np.int64)

    def _open(self, shard: Shard, width: int) -> int:
        if len(self._descriptors) >= MOST_OPEN_SHARDS:
            os.close(self._descriptors.pop(next(iter(self._descriptors))))
        descriptor = _open(shard.file)
        has_its_size = os.fstat(descriptor).st_size == shard.offset + shard.tokens * width
        if not (has_its_size and begins_as_before(functools.partial(os.pread, descriptor), shard)):
            os.close(descriptor)
            raise _changed(shard)
        return descriptor


def _changed(shard: Shard) -> Failure:
    return Failure(f"{shard.file} has changed while the job was running. Put it back, or resume with the new data.")


class _StoredShards:
    """Reads each window from the store by itself, since the samples' order visits all the shards all the time."""

    def __init__(self) -> None:
        self._tags: dict[Shard, str] = {}

    def read(self, shard: Shard, start: int, count: int) -> NDArray[np.int64]:
        try:
            # If the store stays away, the job counts as hung in the end.
            content = patiently(lambda: self._read(shard, start, count), math.inf)
        except ObjectGone:
            raise _changed(shard) from None
        return np.frombuffer(content, shard.dtype).astype(np.int64)

    def _read(self, shard: Shard, start: int, count: int) -> memoryview:
        (bucket, name), width = Bucket.holding(shard.file), np.dtype(shard.dtype).itemsize
        if shard not in self._tags:
            entry = bucket.stat(name)
            has_its_size = entry and entry.size == shard.offset + shard.tokens * width
            if not (
                entry and has_its_size and begins_as_before(functools.partial(_read_object, shard, entry.tag), shard)
            ):
                raise _changed(shard)
            self._tags[shard] = entry.tag
        return _read_object(shard, self._tags[shard], count * width, shard.offset + start * width)


def _read_object(shard: Shard, tag: str, length: int, offset: int) -> memoryview:
    bucket, name = Bucket.holding(shard.file)
    return bucket.read_range(name, offset, length, tag)


_OPEN_SHARDS, _STORED_SHARDS = _OpenShards(), _StoredShards()


class _Shards:
    def __init__(self, listed: Path) -> None:
        self._shards = read_shard_list(listed)
        self.is_stored = is_store_url(self._shards[0].file)
        self._reader = _STORED_SHARDS if self.is_stored else _OPEN_SHARDS
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in self._shards)]

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        pieces = []
        index, stop = bisect.bisect_right(self._starts, start) - 1, start + count
        while start < stop:
            end = min(stop, self._starts[index + 1])
            pieces.append(self._reader.read(self._shards[index], start - self._starts[index], end - start))
            index, start = index + 1, end
        return np.concatenate(pieces)

    def file_at(self, position: int) -> str | None:
        return self._shards[bisect.bisect_right(self._starts, position) - 1].file


class Tokens:
    """Reads the tokens of one part of one source."""

    def __init__(self, stream: Stream, part: str, run_folder: Path) -> None:
        self._label, self._span = stream.label, stream.spans[PARTS.index(part)]
        self._stored: _Shards | _OneFile
        if self._span.file.endswith(shard_list.SUFFIX):
            self._stored = _Shards(run_folder / self._span.file)
        else:
            self._stored = _OneFile(self._span, stream.dtype, run_folder)

    @property
    def are_in_store(self) -> bool:
        return isinstance(self._stored, _Shards) and self._stored.is_stored

    def __len__(self) -> int:
        return self._span.stop - self._span.start

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        return self._stored.read(self._span.start + start, count)

    def describe_stray(self, window: NDArray[np.int64], start: int, vocab: int) -> str | None:
        """Return a message if the window holds an id outside the vocabulary.

        The check before launch can miss one, since it only samples a very large source.
        """
        if window.min() >= 0 and window.max() < vocab:
            return None
        place = int(window.argmin() if window.min() < 0 else window.argmax())
        file = self._stored.file_at(self._span.start + start + place)
        return f"{file or self._label} holds token id {window[place]}"


def changed_file(streams: list[Stream], run_folder: Path, rank: int, ranks: int) -> str | None:
    """Return a file of this rank's share that has changed since the launch, or None.

    Tokenized text is not checked, since it lies in the run folder and stays as it is.
    """
    for surveyed in itertools.islice(_surveyed(streams, run_folder), rank, None, ranks):
        if has_changed(*surveyed):
            return surveyed[0]
    return None


def _surveyed(streams: list[Stream], run_folder: Path) -> Iterator[tuple[str, str, str, int, int]]:
    for stream in streams:
        for file, identity in stream.files.items():
            if file.endswith(shard_list.SUFFIX):
                for shard in read_shard_list(run_folder / file):
                    yield shard.file, shard.dtype, shard.fingerprint, shard.offset, shard.sampled_bytes
            elif identity and os.path.isabs(file):
                yield file, stream.dtype, identity, 0, SAMPLED_BYTES
