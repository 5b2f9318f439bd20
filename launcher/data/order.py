"""Maps each sample to a window of a source. The order depends on the seed alone, and takes no memory at any size."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

from launcher.divisibility import divide_rounding_up
from launcher.store.checkpoints.manifest import SavedOrder
from launcher.store.run.streams import Stream


def seed_from(*parts: object) -> int:
    """Return a 63-bit seed that is the same on every machine and in every release."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def shuffled(position: int, count: int, key: int) -> int:
    """Return the item at `position` in a permutation of `range(count)`.

    The permutation is a Feistel network, repeated until it lands inside the range.
    """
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
        rests = reversed(list(accumulate(reversed(exact))))
        self._shares_of_rest = [(weight / rest).as_integer_ratio() for weight, rest in zip(exact, rests, strict=True)]

    def locate(self, sample: int) -> tuple[int, int]:
        """Return the source of a sample, and how many samples that source gave before it."""
        for source, (part, whole) in enumerate(self._shares_of_rest):
            taken = sample * part // whole
            if (sample + 1) * part // whole > taken:
                return source, taken
            sample -= taken
        raise AssertionError("the last source takes every sample that is left")

    def counts(self, samples: int) -> list[int]:
        """Return how many of the first so many samples each source has given."""
        counts = []
        for part, whole in self._shares_of_rest:
            counts.append(samples * part // whole)
            samples -= counts[-1]
        return counts


class Place(NamedTuple):
    """Records where a source stood when the present blend began."""

    # It seeds the source's shuffle, and stays the source's own when others come and go.
    number: int
    tokens: int
    # The length of the pieces that are shuffled. It stays when --seq shrinks to a divisor of it, and so does the order.
    piece: int


class Order:
    """Orders the samples of a run whose sources, weights or sequence length may have changed on the way."""

    def __init__(self, streams: Sequence[Stream], seq: int, saved: SavedOrder | None = None) -> None:
        """Blend the streams, all of which must give samples. Without `saved`, this blend is the run's first."""
        copies: Counter[str] = Counter()
        self._names = []
        for stream in streams:
            copies[stream.identity] += 1
            self._names.append(f"{stream.identity}/{copies[stream.identity]}")
        self._weights, self._seq = [stream.weight for stream in streams], seq
        self._blend = Blend(self._weights)
        self._since = saved["since"] if saved else 0
        self._places = {name: Place(*place) for name, place in saved["places"].items()} if saved else {}
        for name in self._names:
            place = self._places.setdefault(name, Place(len(self._places), 0, seq))
            if place.piece % seq:
                self._places[name] = place._replace(piece=seq)

    def followed_by(self, streams: Sequence[Stream], seq: int, samples: int) -> "Order":
        """Return the order of a job that takes over after so many samples. Each source goes on where it was."""
        same = Order(streams, seq, self.to_json())
        if (same._names, same._weights, seq) == (self._names, self._weights, self._seq):
            return same
        places = dict(self._places)
        for name, count in zip(self._names, self._blend.counts(samples - self._since), strict=True):
            places[name] = places[name]._replace(tokens=(self._windows_before(name) + count) * self._seq)
        return Order(streams, seq, {"since": samples, "places": {name: [*place] for name, place in places.items()}})

    def _windows_before(self, name: str) -> int:
        return divide_rounding_up(self._places[name].tokens, self._seq)

    def locate(self, sample: int) -> tuple[int, Place, int]:
        """Return a sample's source, that source's place, and how many windows it has given before."""
        source, drawn = self._blend.locate(sample - self._since)
        name = self._names[source]
        return source, self._places[name], self._windows_before(name) + drawn

    def to_json(self) -> SavedOrder:
        return {"since": self._since, "places": {name: [*place] for name, place in self._places.items()}}
