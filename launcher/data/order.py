"""Which window of which source each sample is. It depends on the seed alone, and takes no memory at any size."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction


def seed_from(*parts: object) -> int:
    """A 63-bit seed that is the same on every machine and in every release."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def shuffled(position: int, count: int, key: int) -> int:
    """The item at `position` in a permutation of `range(count)`: a Feistel network, repeated until it lands inside."""
    bits = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = position >> bits, position & mask
        for turn in range(4):
            left, right = right, left ^ (seed_from(key, turn, right) & mask)
        position = left << bits | right
        if position < count:
            return position


class Blend:
    """Deals samples to sources so that every stretch of the run holds them in proportion to their weights."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        self._shares_of_rest = [weight / sum(exact[index:]) for index, weight in enumerate(exact)]

    def locate(self, sample: int) -> tuple[int, int]:
        """The source of a sample, and how many samples that source gave before it."""
        for source, share in enumerate(self._shares_of_rest):
            taken = int(sample * share)
            if int((sample + 1) * share) > taken:
                return source, taken
            sample -= taken
        raise AssertionError("the last source takes every sample that is left")
