"""Remembers the secrets that this process has come across, to keep them out of all that it prints."""

import re
from collections.abc import Iterable

MASK = "***"
# A shorter value could stand in a path or a figure by chance.
_SHORTEST = 8
_secrets: set[str] = set()


def withhold(secrets: Iterable[str]) -> None:
    _secrets.update(secret for secret in secrets if len(secret) >= _SHORTEST)


def forget_all() -> None:
    _secrets.clear()


def without(secrets: Iterable[str], text: str) -> str:
    """Return the text with a mask wherever one of the secrets stands as a word of its own."""
    for secret in sorted(secrets, key=len, reverse=True):
        if secret in text:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", MASK, text)
    return text


def printed(text: str) -> str:
    return without(_secrets, text)
