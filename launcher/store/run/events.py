"""Defines the events that the ranks send to their supervisor, as lines of `.control/events.jsonl`."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Started(NamedTuple):
    # The last step that was made before this attempt.
    step: int
    # Where this attempt's lines begin in `metrics.jsonl`.
    metrics_offset: int


class Saved(NamedTuple):
    step: int
    path: str


class Tested(NamedTuple):
    loss: float


class Noted(NamedTuple):
    text: str


class Warned(NamedTuple):
    text: str


class Spent(NamedTuple):
    # The training has stood still for this long, for "validating" or for "saving".
    part: str
    seconds: float


class Configured(NamedTuple):
    # What a script says that it runs with.
    settings: dict[str, Any]


Event = Started | Saved | Tested | Noted | Warned | Spent | Configured
_KINDS: dict[str, type[Event]] = {
    "started": Started,
    "saved": Saved,
    "tested": Tested,
    "note": Noted,
    "warning": Warned,
    "spent": Spent,
    "settings": Configured,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def event_as_json(event: Event) -> dict[str, Any]:
    return {"kind": _NAMES[type(event)], **event._asdict()}


def parse_event(line: Mapping[str, Any]) -> Event | None:
    """Return the event that a line describes, or None if it is no known event."""
    try:
        kind = _KINDS[line["kind"]]
        return kind(*(line[name] for name in kind._fields))
    except (KeyError, TypeError):
        return None
