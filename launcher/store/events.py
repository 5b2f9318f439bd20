"""What the ranks tell their supervisor, as lines of `.control/events.jsonl`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar


@dataclass(frozen=True)
class Event:
    kind: ClassVar[str]

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}


@dataclass(frozen=True)
class Started(Event):
    kind = "started"
    # The last step that had been made before.
    step: int
    # Where this attempt's lines begin in `metrics.jsonl`.
    metrics_offset: int


@dataclass(frozen=True)
class Saved(Event):
    kind = "saved"
    step: int
    path: str


@dataclass(frozen=True)
class Tested(Event):
    kind = "tested"
    loss: float


@dataclass(frozen=True)
class Noted(Event):
    kind = "note"
    text: str


@dataclass(frozen=True)
class Warned(Event):
    kind = "warning"
    text: str


_KINDS = {event.kind: event for event in (Started, Saved, Tested, Noted, Warned)}


def parse_event(line: Mapping[str, Any]) -> Event | None:
    """None for a line that is none of these."""
    try:
        event = _KINDS[line["kind"]]
        return event(**{field.name: line[field.name] for field in fields(event)})
    except (KeyError, TypeError):
        return None
