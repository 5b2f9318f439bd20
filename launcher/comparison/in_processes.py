"""Spreads the writing of many run folders over processes. Threads would spend their time waiting for each other."""

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_PROCESSES = 4
_ITEMS_EACH = 8
_work: Callable[[int], Any]


def map_in_processes(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Return the result for each item. Only results are pickled, and the others inherit what the first has cached."""
    results = [*map(work, items[:1])]
    count = min(_MOST_PROCESSES, len(items) // _ITEMS_EACH)
    if count < 2:
        return [*results, *map(work, items[1:])]
    with multiprocessing.get_context("fork").Pool(count, _begin, [lambda number: work(items[number])]) as pool:
        return results + pool.map(_do, range(1, len(items)))


def _begin(work: Callable[[int], Any]) -> None:
    global _work
    _work = work
    # The parent ends its workers itself.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _do(number: int) -> Any:
    return _work(number)
