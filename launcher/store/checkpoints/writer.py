"""Writes checkpoints. Ranks fill a hidden draft folder; one rename makes it a checkpoint."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.migrations import Format
from launcher.store.checkpoints.manifest import MANIFEST, FileEntry, Manifest, manifest_checksum
from launcher.store.checkpoints.reader import tensor_key
from launcher.store.checkpoints.safetensors_layout import header
from launcher.store.files import sync_folder, write_durably

_FILE_BYTES = 2**28
# One thread can hash while the other waits for the storage.
_THREADS = 2


class RankWriter:
    """Writes and hashes one rank's files in threads. An error in a thread is raised only by `finish`."""

    def __init__(self, draft: Path, rank: int, buffer_bytes: int, on_progress: Callable[[], None]) -> None:
        """Let up to `buffer_bytes` wait to be written, besides the file that is being filled. Adding more blocks."""
        self._draft, self._rank = draft, rank
        self._buffer_bytes, self._on_progress = buffer_bytes, on_progress
        self._threads = ThreadPoolExecutor(_THREADS, "checkpoint")
        self._files: dict[str, Future[FileEntry]] = {}
        self._waiting: deque[tuple[Future[FileEntry], int]] = deque()
        self._stretches_of: dict[str, list[tuple[str, int, int]]] = {}
        self._tensors: dict[str, NDArray[Any]] = {}
        self._stretches: list[tuple[str, int, int]] = []
        self._pending_bytes = 0

    def add(self, name: str, start: int, values: Mapping[str, NDArray[Any]]) -> None:
        """Add a stretch of a tensor. The arrays are not copied, so nothing may change them afterwards."""
        self._tensors.update({tensor_key(name, kind, start): array for kind, array in values.items()})
        self._stretches.append((name, start, len(values["weight"])))
        self._pending_bytes += sum(array.nbytes for array in values.values())
        if self._pending_bytes >= _FILE_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._tensors:
            name = f"rank-{self._rank}-{len(self._files)}.safetensors"
            tensors, self._stretches_of[name] = self._tensors, self._stretches
            self._tensors, self._stretches, self._pending_bytes = {}, [], 0
            self.add_tensors(name, tensors)

    def add_tensors(self, name: str, tensors: Mapping[str, NDArray[Any]]) -> None:
        # After one failure the save is lost, and each further failure would keep its arrays alive.
        if any(file.done() and file.exception() for file in self._files.values()):
            return
        # The widest type goes first, so that each tensor's offset is a multiple of its item size.
        ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
        start = header({key: (array.dtype, array.shape) for key, array in ordered.items()})
        pieces = [memoryview(start), *(array.reshape(-1).view(np.uint8).data for array in ordered.values())]
        self._files[name] = self._threads.submit(self._write, name, pieces)
        self._waiting.append((self._files[name], sum(map(len, pieces))))
        while sum(size for file, size in self._waiting if not file.done()) > self._buffer_bytes:
            wait([self._waiting.popleft()[0]])

    def add_copy(self, path: Path) -> None:
        self._files[path.name] = self._threads.submit(lambda: self._write(path.name, [memoryview(path.read_bytes())]))

    def _write(self, name: str, pieces: list[memoryview]) -> FileEntry:
        """Write and hash one file. Neither copies a piece or holds the GIL."""
        self._draft.mkdir(parents=True, exist_ok=True)
        checksum = hashlib.sha256()
        with (self._draft / name).open("wb") as file:
            for piece in pieces:
                checksum.update(piece)
                file.write(piece)
                self._on_progress()
            file.flush()
            os.fsync(file.fileno())
        return {"bytes": sum(map(len, pieces)), "sha256": checksum.hexdigest()}

    def finish(self) -> dict[str, FileEntry]:
        """Wait for the threads, and return this rank's part of the manifest."""
        self._threads.shutdown()
        files = {name: file.result() for name, file in self._files.items()}
        for name, stretches in self._stretches_of.items():
            files[name]["stretches"] = stretches
        return files


def publish(draft: Path, manifest: Manifest) -> Path:
    document = {"format": Format.CHECKPOINT.version, **manifest}
    document["sha256"] = manifest_checksum(document)
    write_durably(draft / MANIFEST, json.dumps(document).encode())
    sync_folder(draft)
    published = draft.rename(draft.with_name(f"step-{manifest['step']}"))
    sync_folder(draft.parent)
    return published
