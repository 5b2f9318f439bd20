"""Describes a package that the ranks' interpreter must have installed."""

from typing import NamedTuple

from packaging.version import InvalidVersion, Version


class Requirement(NamedTuple):
    package: str
    lowest: str
    # Messages use this as the subject of a sentence, such as "--compile".
    needed_by: str
    # The command that installs it, if pip does not.
    installer: str | None = None


def release(version: str) -> tuple[int, ...]:
    """Return the version's numbers, or an empty tuple if it cannot be parsed."""
    try:
        return Version(version).release
    except InvalidVersion:
        return ()
