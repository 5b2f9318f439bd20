"""Defines a checkpoint's `manifest.json`. It stays a dictionary, since its checksum covers the document as written."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from launcher.store.run.metrics import Record

MANIFEST = "manifest.json"


class FileEntry(TypedDict):
    bytes: int
    sha256: str
    # For each stretch in the file: its tensor's name, its start and its length.
    stretches: NotRequired[list[tuple[str, int, int]]]


class OtherOptimizer(TypedDict):
    """Describes the state of an optimizer that a DeepSpeed config names in place of AdamW."""

    type: str
    tensors: list[str]
    numbers: dict[str, Any]


class SavedOrder(TypedDict):
    """Records where each source of the training data stood at the sample with which the present blend began."""

    since: int
    places: dict[str, list[int]]


class SavedState(TypedDict):
    """Holds what the ranks report about the files that they have written."""

    step: int
    samples: int
    tokens: NotRequired[int]
    # Adam's own count, which leaves out the steps that overflowed.
    optimizer_steps: int
    loss_scale: dict[str, Any] | None
    tensors: dict[str, tuple[int, ...]]
    files: dict[str, FileEntry]
    updates: NotRequired[int]
    other_optimizer: NotRequired[OtherOptimizer | None]


class Manifest(SavedState):
    # A copy of `job.json`.
    job: dict[str, Any]
    # Up to 0.3 a job read its data as if it had always had the same blend.
    order: NotRequired[SavedOrder]
    # True if it was saved only because half an hour had passed. Newer checkpoints replace such a one.
    is_routine: NotRequired[bool]
    # The metrics of the last steps that were not yet in `metrics.jsonl` at the save, and the last line that was.
    unwritten_metrics: NotRequired[list[Record]]
    last_written_metrics: NotRequired[Record | None]


def manifest_checksum(document: Mapping[str, Any]) -> str:
    content = {key: value for key, value in document.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
