"""Wraps the methods of a library's objects for a while."""

import functools
from collections.abc import Callable
from typing import Any


class Covers:
    """Wraps methods of single objects with our own, until a training ends."""

    def __init__(self) -> None:
        # Each entry has the object, the name, and the object's own attribute (None for a method of its class).
        self._covered: list[tuple[Any, str, Any]] = []

    def add(self, owner: Any, name: str, cover: Callable[..., Any]) -> None:
        """Replace a method with `cover`, which gets the original as its first argument."""
        method = getattr(owner, name)
        self._covered.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, functools.partial(cover, method))

    def remove_all(self) -> None:
        for owner, name, own in reversed(self._covered):
            vars(owner).pop(name, None)
            if own:
                setattr(owner, name, own)
        self._covered = []
