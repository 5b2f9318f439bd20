"""Defines what an option's declaration can say. The rest of the code asks for these traits, and lists no names."""

from dataclasses import field
from enum import Enum, Flag, auto
from typing import Any, NamedTuple

from launcher.job.values import Kind


class Reach(Enum):
    """Says how an option takes effect. A job with a script is warned if it sets one that cannot reach the script."""

    # gptlaunch acts on it, whatever the ranks run.
    LAUNCH = auto()
    # The rendered config holds it.
    CONFIG = auto()
    # The built-in trainer acts on it, and a Megatron script gets it as a flag.
    FLAGS = auto()
    # Only the built-in trainer acts on it.
    TRAINER = auto()


class Trait(Flag):
    # gptlaunch fills it in, and it has neither a flag nor a key in a job file.
    INTERNAL = auto()
    # `job.json` and `--json` leave it out while it has its default.
    SPARSE = auto()
    # A later source's entries are added to an earlier source's, so that a site preset's lines stay.
    ADDS_UP = auto()
    # It may hold a secret, which is then masked wherever the job is shown.
    FREE_TEXT = auto()
    # It is never uploaded to a tracker.
    PRIVATE = auto()
    # It says where or how one launch began, so a saved job does not hand it on to the next.
    ONE_LAUNCH = auto()
    # It is worked out when the run begins, and not again at a resume.
    PINNED = auto()
    # A script has its own value for it, unless someone sets it.
    SCRIPTS_OWN = auto()
    # The miniature of `smoke` keeps its value.
    IN_MINIATURE = auto()
    # It concerns where the real job runs, saves or reports, so a script's trial under `smoke` drops it.
    REAL_RUN = auto()
    # It changes how a job is computed and not what it learns, so `compare` ranks its variants by speed.
    SAME_LEARNING = auto()


NO_TRAITS = Trait(0)


class Option(NamedTuple):
    section: str
    # This is a topic of `run --help`, and a table of the file that `init` writes. Sections may share one.
    group: str
    kind: Kind
    default: Any
    help: str
    aliases: tuple[str, ...]
    # This describes the default of an option whose value is worked out from the others.
    derived: str
    reach: Reach
    traits: Trait


def section(title: str, group: str, usual_reach: Reach, usual_traits: Trait = NO_TRAITS) -> Any:
    """Return the function that declares a section's options. Each has the usual traits, unless it goes `without`."""

    def option(
        kind: Kind,
        default: Any,
        help: str,
        *aliases: str,
        derived: str = "",
        reach: Reach = usual_reach,
        traits: Trait = NO_TRAITS,
        without: Trait = NO_TRAITS,
    ) -> Any:
        traits = (usual_traits | traits) & ~without
        metadata = {"option": Option(title, group, kind, default, help, aliases, derived, reach, traits)}
        if isinstance(default, dict):
            return field(default_factory=dict, metadata=metadata)
        return field(default=default, metadata=metadata)

    return option


def describe_default(option: Option) -> str:
    if option.derived:
        return option.derived
    if isinstance(option.default, bool):
        return "on" if option.default else "off"
    values = option.default if isinstance(option.default, tuple) else [option.default]
    return ",".join(f"{value:g}" if isinstance(value, float) else str(value) for value in values if value is not None)
