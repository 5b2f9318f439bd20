"""What is known of one weight tensor.

Every tensor that tensor parallelism splits is laid out so that the split runs along its first axis. What any rank
holds of any tensor is therefore one stretch of the flattened whole, and a checkpoint is a set of stretches.
"""

import math
from enum import Enum
from typing import NamedTuple

from launcher.divisibility import divide_rounding_up

# Matrix units like sides that are a multiple of this.
_ROW_MULTIPLE = 8


class Split(Enum):
    """How the ranks of a tensor group share a tensor."""

    WHOLE = "each holds all of it"
    # Rows of zeros make up the number. They reach no result, so they get no gradient and stay zeros.
    EVENLY = "each holds as many rows as the others"
    PADDED = "as EVENLY, and each share is also a multiple of 8 rows"


class StartValues(NamedTuple):
    """A constant, or a normal distribution around 0 if it has a deviation."""

    constant: float = 0.0
    deviation: float = 0.0


class TensorSpec(NamedTuple):
    # Checkpoints store it under this name, which also seeds its start values. It must never change.
    name: str
    shape: tuple[int, ...]
    split: Split
    start: StartValues
    decays: bool
    huggingface_name: str
    # True if Hugging Face stores the transpose.
    is_transposed: bool = False
    # How many projections are fused in it. Ours lie head by head, and Hugging Face's one after another.
    fused_projections: int = 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def huggingface_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.is_transposed else self.shape

    @property
    def is_split(self) -> bool:
        return self.split is not Split.WHOLE

    def size_on_rank(self, mp: int) -> int:
        """With its padding."""
        if self.split is Split.PADDED:
            return padded_rows(self.shape[0], mp) * math.prod(self.shape[1:])
        if self.split is Split.EVENLY:
            return divide_rounding_up(self.shape[0], mp) * math.prod(self.shape[1:])
        return self.size


def padded_rows(rows: int, mp: int) -> int:
    """Of a token table, on each of `mp` ranks."""
    if mp == 1:
        return rows
    return divide_rounding_up(rows, _ROW_MULTIPLE * mp) * _ROW_MULTIPLE
