"""Defines `status.json` and `.control/exit-RANK.json`, which say how a run stands and how its ranks ended."""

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
    """Return whether a run ended because it was told to, and nothing went wrong on the way."""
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
    """Describes `status.json`. The supervisor and rank 0 each update their own keys, which are absent until known."""

    format: int
    state: State
    error: str | None
    # The signal that stopped the run.
    signal: int | None
    # True if the run ended in a way after which a queue may start it again.
    may_restart: bool
    restarts: int
    # ISO 8601 times of the first launch, of the last if there was more than one, and of that one's end.
    started_at: str
    resumed_at: str
    ended_at: str | None
    # The host of each node. It is empty where the scheduler does not know them.
    hosts: list[str]
    # How often the job has been requeued for losing a node, keyed by its job id and its newest saved step.
    requeues_for_nodes: dict[str, int]
    # Where the ranks left off, and the newest step that the run itself has saved.
    step: int
    saved_step: int
    # True if the ranks have finished, and the run's store may still lack some of their work.
    has_trained: bool
    versions: dict[str, str]
    ranks: list[RankReport]
    # Only a `Mirror` has these, since it lacks the files that would tell.
    has_begun: bool
    checkpoint: str | None
    settings: dict[str, Any]
    summary: dict[str, Any] | None


def without_damage(stored: dict[str, Any]) -> Status:
    """Return the stored status without any time that cannot be read, or an empty one if its state is unknown."""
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
    """Records how a rank ended. `worker/boot.py` writes it."""

    rank: str
    time: float
    # Negative for a signal.
    code: int
    # Where this attempt's output begins in the rank's log.
    log_offset: int = 0
    # The exception that ended the rank, whether that is one of ours, and if so whether a restart may help.
    error: str | None = None
    explained: bool = False
    may_pass: bool = False
    # The signal that ended a script while Python exited, after its work was done.
    teardown_signal: int | None = None
    # The signal at which a script stopped in good order.
    stopped_by: int | None = None

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "ExitRecord":
        return cls(**{name: saved[name] for name in cls._fields if name in saved})
