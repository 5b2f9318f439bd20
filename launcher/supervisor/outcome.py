"""Describes how a launch has ended."""

from typing import NamedTuple

from launcher.store.run.status import State, Status


class Outcome(NamedTuple):
    state: State
    exit_code: int
    error: str | None = None
    has_lost_nodes: bool = False
    # A signal from outside stopped it, and neither `gptlaunch stop` nor one that only the ranks got.
    was_signalled: bool = False
    # This launch has made a checkpoint.
    has_saved: bool = False

    def as_status(self) -> Status:
        stop_signal = self.exit_code - 128 if self.exit_code > 128 else None
        may_restart = self.state != "completed" and (self.was_signalled or self.has_lost_nodes)
        return {"state": self.state, "error": self.error, "signal": stop_signal, "may_restart": may_restart}
