"""Builds a safetensors header. The library would copy all of a file's tensors into one buffer before writing."""

import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_STORED_AS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "uint8": "U8"}


def header(
    tensors: Mapping[str, tuple[np.dtype[Any], Sequence[int]]], metadata: Mapping[str, str] | None = None
) -> bytes:
    """Return the header for tensors of these types and shapes, whose bytes must follow it in this order."""
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        end = offset + dtype.itemsize * math.prod(shape)
        entries[name] = {"dtype": _STORED_AS[dtype.name], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
