"""Defines a job as the user asked for it, and the purpose that it is checked for."""

import shlex
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from launcher.problems import Fix, as_flags

if TYPE_CHECKING:
    from launcher.job.portable import PortableJob
    from launcher.job.settings import Source


class Request(NamedTuple):
    flags: Mapping[str, Any]
    presets: Sequence[str] = ()
    job_files: Sequence[str] = ()
    at_least_zero_1: bool = False
    # Settings that the command decides for itself, whatever a file says.
    left_out: Sequence[str] = ()
    # Variables for the job that are not stored, from a command that has made this request from another.
    secrets: Mapping[str, str] = {}
    # A job that was resolved before. The presets override it.
    saved: "Source | None" = None
    # A job whose files were read on another machine. If it is set, it replaces all the fields above.
    asked: "PortableJob | None" = None


class Purpose(Enum):
    RUN = auto()
    DRY_RUN = auto()
    SMOKE = auto()
    DOCTOR = auto()
    PLAN = auto()
    SEARCH = auto()
    REHEARSAL = auto()

    @property
    def contacts_hosts(self) -> bool:
        return self in (Purpose.RUN, Purpose.DOCTOR)

    @property
    def examines_hosts(self) -> bool:
        """Return whether the hosts are checked, as far as they can be seen. A plan is for any machine."""
        return self not in (Purpose.PLAN, Purpose.SEARCH, Purpose.REHEARSAL)

    def is_far_from(self, destination: str | None) -> bool:
        """Return whether this machine only stands in for that of --on. All but a dry run is checked over there."""
        return bool(destination) and self is Purpose.DRY_RUN


def arguments_with(request: Request, choices: Fix) -> list[str]:
    """Return the arguments for `gptlaunch run`: what was given, and what the search chose."""
    from launcher.job.environment import withhold_secrets

    flags = withhold_secrets({**request.flags, **choices})[0]
    words = [word for name in request.presets for word in ("--preset", name)]
    words += [word for name in request.job_files for word in ("--job", name)]
    if request.at_least_zero_1:
        words.append("-z")
    flags.pop("auto", None)
    after_dashes = flags.pop("args", ())
    for name, given in flags.items():
        values = given if isinstance(given, list | tuple) else [given]
        for value in values:
            words += shlex.split(as_flags({name: value}))
    if after_dashes:
        words += ["--", *after_dashes]
    return words
