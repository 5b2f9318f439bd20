"""Computes the marks that tell one training of a script from another."""

import contextlib
import os
import traceback
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from .tensors import plain_tensors

_SAMPLED = 16
_SAMPLED_VALUES = 64


def mark(take: Callable[[], int | None]) -> int | None:
    """Take a mark, or return None if that fails. The other marks still tell the trainings apart."""
    with contextlib.suppress(Exception):
        return take()
    return None


def checksum(value: Any) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))


def _spread(items: Sequence[Any]) -> Sequence[Any]:
    return items[:: max(1, len(items) // _SAMPLED)]


def mark_of_model(model: Any) -> int:
    """Return a checksum of the weights' names. Their shapes may depend on the ranks."""
    return checksum([name.replace("_orig_mod.", "") for name, _ in model.named_parameters()])


def mark_of_weights(model: Any) -> int | None:
    """Return a checksum of a few of the trained values, or None if this rank holds none."""
    sample = _spread(list(plain_tensors(weight for weight in model.parameters() if weight.requires_grad)))
    if not sample:
        return None
    return checksum([weight.flatten()[:_SAMPLED_VALUES].tolist() for weight in sample])


def mark_of_samples(data: Any) -> int:
    """Return a checksum of what a dataset holds. No sample is fetched, since that may draw random numbers."""
    if type(data) in (list, tuple):
        return checksum(_spread(data))
    if hasattr(data, "_fingerprint"):
        return checksum(data._fingerprint)
    if hasattr(data, "indices"):
        return checksum(list(_spread(data.indices)))
    return checksum(list(map(_spread, data.tensors)))


def mark_of_site() -> int:
    """Return a checksum of the lines of the user's own code that have led here."""
    ours = os.path.dirname(os.path.dirname(__file__))
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith((ours, "<"))]
    return checksum([(os.path.basename(frame.filename), frame.lineno, frame.line) for frame in frames])
