"""How a run stands and how its ranks ended: `status.json`, and `.control/exit-RANK.json`."""

import re
import signal
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypedDict, cast, get_args

State = Literal["not started", "queued", "running", "completed", "failed", "interrupted"]
ACTIVE: tuple[State, ...] = ("queued", "running")
STOPPED_ON_REQUEST = "Stopped on request."
# Earlier releases' runs have only these words to tell a stop from a failure.
_PLAIN_STOP = re.compile(
    r"Stopped( on request| by SIG\w+| while it was in the queue| before the job began)?\."
    r"( The ranks (were ended at once|had not been started)\.)?"
)


def is_plain_stop(error: str | None) -> bool:
    """Whether a run ended because it was told to, and nothing went wrong on the way."""
    return _PLAIN_STOP.fullmatch(str(error)) is not None


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def describe_stop(signal_number: int, *, was_requested: bool) -> str:
    return STOPPED_ON_REQUEST if was_requested else f"Stopped by {signal_name(signal_number)}."


def as_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")


class RankReport(TypedDict):
    rank: int
    pid: int
    device: str
    parameters_held: int
    master_weight_bytes: int
    optimizer_state_bytes: int


class Status(TypedDict, total=False):
    """The supervisor and rank 0 each update their own keys, and a key is absent until it is known."""

    format: int
    state: State
    error: str | None
    # The signal that stopped the run.
    signal: int | None
    # It ended in a way after which a queue may start it again.
    may_restart: bool
    restarts: int
    # In ISO 8601: its first launch, its last if there was more than one, and that one's end.
    started_at: str
    resumed_at: str
    ended_at: str | None
    # By node. Empty where the launcher does not know them.
    hosts: list[str]
    # How often the job has gone back to its queue from where it stands, for losing a node.
    requeues_for_nodes: dict[str, int]
    # Where the ranks left off, and the newest step that the run itself has saved.
    step: int
    saved_step: int
    versions: dict[str, str]
    ranks: list[RankReport]
    # Only in a `Mirror`, which lacks the files that would tell.
    has_begun: bool
    checkpoint: str | None
    settings: dict[str, Any]


def without_damage(stored: dict[str, Any]) -> Status:
    """A state or a time that cannot be read is not known, as in a file that cannot be read at all."""
    if stored.get("state") not in get_args(State):
        return {}
    for key in ("started_at", "resumed_at", "ended_at"):
        if stored.get(key) is not None and not _is_time(stored[key]):
            del stored[key]
    return cast(Status, stored)


def _is_time(stored: Any) -> bool:
    try:
        return datetime.fromisoformat(stored).tzinfo is not None
    except (TypeError, ValueError):
        return False


class ExitRecord(NamedTuple):
    """`worker/boot.py` writes it."""

    rank: str
    time: float
    # Negative for a signal.
    code: int
    # Where this attempt's output begins in the rank's log.
    log_offset: int = 0
    # The exception that ended it, whether that is one of ours, and if so whether a restart may help.
    error: str | None = None
    explained: bool = False
    may_pass: bool = False
    # What ended a script while Python exited, after its work was done.
    teardown_signal: int | None = None
    # The signal at which a script stopped in good order.
    stopped_by: int | None = None

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "ExitRecord":
        return cls(**{name: saved[name] for name in cls._fields if name in saved})
