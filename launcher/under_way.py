"""Tells whoever has started this command that its run is under way: it has its code, and `status` and `stop` work."""

from collections.abc import Callable

# Each gets the run's folder, and whether the command goes on to see the run through.
_listeners: list[Callable[[str, bool], object]] = []


def listen(listener: Callable[[str, bool], object]) -> None:
    _listeners.append(listener)


def announce(out: str, *, goes_on: bool) -> None:
    """Call each listener once, in the order in which they came."""
    while _listeners:
        _listeners.pop(0)(out, goes_on)
