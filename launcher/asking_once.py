"""Spares the variants of a comparison from each asking this machine and the cluster the same questions."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

_Answer = TypeVar("_Answer")
_answers: dict[Hashable, Any] | None = None


@contextlib.contextmanager
def asking_once() -> Iterator[None]:
    """Have `once` remember its answers during this block, which must be too short for them to go stale."""
    global _answers
    _answers = {}
    try:
        yield
    finally:
        _answers = None


def once(question: Hashable, ask: Callable[[], _Answer]) -> _Answer:
    if _answers is None:
        return ask()
    if question not in _answers:
        _answers[question] = ask()
    answer: _Answer = _answers[question]
    return answer
