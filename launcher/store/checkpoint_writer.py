"""Writes checkpoints. Ranks fill a hidden draft folder; one rename makes it a checkpoint."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors.numpy import save

from launcher.store.checkpoint import tensor_key
from launcher.store.files import sync_folder, write_durably
from launcher.store.manifest import CHECKPOINT_FORMAT, MANIFEST, FileEntry, Manifest, manifest_checksum

# Bounds the host memory that a rank needs to save.
_FILE_BYTES = 2**28


class RankWriter:
    """One rank's files. `files` is its part of the manifest."""

    def __init__(self, draft: Path, rank: int) -> None:
        self.files: dict[str, FileEntry] = {}
        self._draft, self._rank = draft, rank
        self._tensors: dict[str, NDArray[Any]] = {}
        self._stretches: list[tuple[str, int, int]] = []
        self._pending_bytes = 0
        draft.mkdir(parents=True, exist_ok=True)

    def add(self, name: str, start: int, values: Mapping[str, NDArray[Any]]) -> None:
        self._tensors.update({tensor_key(name, kind, start): array for kind, array in values.items()})
        self._stretches.append((name, start, len(values["weight"])))
        self._pending_bytes += sum(array.nbytes for array in values.values())
        if self._pending_bytes >= _FILE_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._tensors:
            name = f"rank-{self._rank}-{len(self.files)}.safetensors"
            self.add_file(name, save(self._tensors))
            self.files[name]["stretches"] = self._stretches
            self._tensors, self._stretches, self._pending_bytes = {}, [], 0

    def add_file(self, name: str, content: bytes) -> None:
        write_durably(self._draft / name, content)
        self.files[name] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def publish(draft: Path, manifest: Manifest) -> Path:
    document = {"format": CHECKPOINT_FORMAT, **manifest}
    document["sha256"] = manifest_checksum(document)
    write_durably(draft / MANIFEST, json.dumps(document).encode())
    sync_folder(draft)
    published = draft.rename(draft.with_name(f"step-{manifest['step']}"))
    sync_folder(draft.parent)
    return published
