"""Replays a job's allocations through a model of torch's caching allocator, to find what it would reserve.

The sizes are those of `c10/core/AllocatorConfig.h`. A block that waits for another stream is taken to be free at once,
since the allocator waits for that stream before it gives up.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

_MIB = 2**20
_SMALLEST_BLOCK = 512
_LARGEST_SMALL_BLOCK = _MIB
_SMALL_SEGMENT = 2 * _MIB
_MEDIUM_SEGMENT = 20 * _MIB
_LARGEST_MEDIUM_BLOCK = 10 * _MIB


@dataclass(slots=True, eq=False)
class Block:
    size: int
    stream: int
    made_in: str = ""
    part: str = ""
    # These count the backward passes that had ended when it was made, and when it was freed.
    made_after: int = 0
    freed_after: int | None = None


def rounded(size: int, unit: int = _SMALLEST_BLOCK) -> int:
    return -(-size // unit) * unit


class _Pool:
    """Holds the segments of one stream, for either small or large blocks."""

    def __init__(self) -> None:
        self.segments: dict[int, int] = {}
        # The free stretches, as sorted (size, start), by their start, and by their end.
        self._sorted: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}
        self._end = 0

    def take(self, size: int) -> tuple[int, int] | None:
        """Return the start and size of the smallest free stretch that holds a block, with any rest split off."""
        place = bisect.bisect_left(self._sorted, (size, 0))
        if place == len(self._sorted):
            return None
        start = self._sorted[place][1]
        found = self._remove(start)
        if size > _LARGEST_SMALL_BLOCK and found - size <= _LARGEST_SMALL_BLOCK:
            return start, found
        if found > size:
            self._add(start + size, found - size)
        return start, size

    def give_back(self, start: int, size: int) -> None:
        if start + size in self._size_at:
            size += self._remove(start + size)
        if start in self._start_before:
            start = self._start_before[start]
            size += self._remove(start)
        self._add(start, size)

    def grow(self, size: int) -> None:
        # The gap keeps stretches of different segments from being joined.
        start, self._end = self._end, self._end + size + 1
        self.segments[start] = size
        self._add(start, size)

    def release(self) -> int:
        """Give up the segments that are wholly free, and return their bytes."""
        unused = [start for size, start in self._sorted if self.segments.get(start) == size]
        for start in unused:
            del self.segments[start]
        return sum(map(self._remove, unused))

    def _add(self, start: int, size: int) -> None:
        bisect.insort(self._sorted, (size, start))
        self._size_at[start], self._start_before[start + size] = size, start

    def _remove(self, start: int) -> int:
        size = self._size_at.pop(start)
        del self._start_before[start + size]
        del self._sorted[bisect.bisect_left(self._sorted, (size, start))]
        return size


def _segment_for(size: int) -> int:
    if size <= _LARGEST_SMALL_BLOCK:
        return _SMALL_SEGMENT
    if size < _LARGEST_MEDIUM_BLOCK:
        return _MEDIUM_SEGMENT
    return rounded(size, _SMALL_SEGMENT)


def most_reserved(events: Iterable[Block | None], room: int) -> int:
    """Return the most bytes that the allocator holds. More than `room` means that it runs out of memory."""
    pools: defaultdict[tuple[int, bool], _Pool] = defaultdict(_Pool)
    placed: dict[Block, tuple[int, int]] = {}
    reserved = most = 0
    for block in events:
        if block is None:
            reserved -= sum(pool.release() for pool in pools.values())
            continue
        pool = pools[block.stream, block.size <= _LARGEST_SMALL_BLOCK]
        if block in placed:
            pool.give_back(*placed.pop(block))
            continue
        while not (stretch := pool.take(block.size)):
            segment = _segment_for(block.size)
            if reserved + segment > max(room, most):
                reserved -= sum(pool.release() for pool in pools.values())
            pool.grow(segment)
            reserved += segment
            most = max(most, reserved)
        placed[block] = stretch
    return most


def most_mapped(events: Iterable[Block | None]) -> int:
    """Return what the allocator needs with `expandable_segments`, under which it can give up any unused page.

    Each stretch of live blocks may waste part of a page at each end. On average, that is one page.
    """
    alive: set[Block] = set()
    live = most = large = 0
    for block in filter(None, events):
        sign = -1 if block in alive else 1
        alive ^= {block}
        live += sign * block.size
        # Blocks of the set-up lie side by side.
        large += sign * (block.size > _MEDIUM_SEGMENT and block.made_in != "set-up")
        most = max(most, live + min(large * _MEDIUM_SEGMENT // 2, live // 50))
    return most
