"""Defines `attempts.json`, which keeps every start of a run's ranks: when and where it ran, and how it ended."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from launcher.migrations import Format
from launcher.store.files import afresh, write_json

ATTEMPTS = "attempts.json"
Ending = Literal["completed", "crash", "lost node", "stop", "time limit", "signal", "killed"]


@dataclass
class Attempt:
    # The times are seconds since 1970, by the supervisor's clock.
    started_at: float
    # The supervisor renews this every few seconds, so it is the end of an attempt that was killed.
    seen_at: float
    hosts: list[str]
    gpus: int
    # This is the SHA-256 of the run's copy of its project.
    code: str | None = None
    queued_at: float | None = None
    ended_by: Ending | None = None
    error: str | None = None
    first_step: int | None = None
    last_step: int | None = None
    starting_s: float = 0
    validating_s: float = 0
    saving_s: float = 0
    # Each entry has a step, and the seconds of training up to it. The last one is for the last step.
    trained: list[tuple[int, float]] = field(default_factory=list)
    # These settings differ from those of the attempt before. Each has its old and its new value.
    changed: dict[str, list[Any]] = field(default_factory=dict)


@dataclass
class Attempts:
    attempts: list[Attempt] = field(default_factory=list)
    # This is when the run was submitted, until an attempt has begun.
    queued_at: float | None = None
    # These are the last settings with which a step was made.
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def waiting_since(self) -> float | None:
        """Return when the job entered the queue. One that is requeued has waited since its last attempt."""
        return self.queued_at or (self.attempts[-1].seen_at if self.attempts else None)

    @classmethod
    def read(cls, run: Path) -> "Attempts":
        """Read the file. A run of an earlier release has none, and one that is damaged counts as none."""
        try:
            saved = json.loads(afresh(run / ATTEMPTS).read_bytes())
            Format.ATTEMPTS.require(saved["format"], run / ATTEMPTS)
            names = [one.name for one in fields(Attempt)]
            attempts = [Attempt(*(one[name] for name in names)) for one in saved["attempts"]]
            return cls(attempts, saved["queued_at"], saved["settings"])
        except (OSError, ValueError, KeyError, TypeError):
            return cls()

    def write(self, run: Path) -> None:
        write_json(run / ATTEMPTS, {"format": Format.ATTEMPTS.version, **asdict(self)})
