"""What the ranks' interpreter must have installed."""

from typing import NamedTuple


class Requirement(NamedTuple):
    package: str
    lowest: str
    # The subject of a sentence, such as "--compile".
    needed_by: str
    # The command that installs it, if pip does not.
    installer: str | None = None
