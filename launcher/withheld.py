"""Remembers the secrets that this process has come across, to keep them out of all that it prints."""

import re
from collections.abc import Iterable

MASK = "***"
# A shorter value could stand in a path or a figure by chance.
_SHORTEST = 8
_secrets: set[str] = set()
_stand_ins: dict[str, str] = {}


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


def show_as(folder: str, name: str) -> None:
    """Have a name printed in place of a temporary folder, which would mean nothing to the reader."""
    _stand_ins[folder] = name


def printed(text: str) -> str:
    for folder, name in _stand_ins.items():
        text = text.replace(folder, name)
    return without(_secrets, text)
