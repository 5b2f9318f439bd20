"""Holds a signal back until the training has reached a step at which it can save."""

import os
import signal
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
_DEFAULTS = (signal.SIG_DFL, signal.default_int_handler)


class Stopped(SystemExit):
    """Ends the script, so that it does not take a half-trained model for a finished one."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number


class _Signals:
    def __init__(self) -> None:
        self.received: set[int] = set()
        self._replaced: dict[int, Any] = {}
        # multiprocessing ends a pool's workers with SIGTERM.
        os.register_at_fork(after_in_child=self.release)

    def unclaimed(self) -> list[int]:
        """A script that has a handler of its own keeps it."""
        return [number for number in STOP_SIGNALS if signal.getsignal(number) in _DEFAULTS]

    def hold(self, numbers: list[int]) -> None:
        for number in numbers:
            self._replaced[number] = signal.signal(number, self._note)

    def release(self) -> None:
        # SIGUSR1 only warns of a time limit, so it must not end a script that is writing its results.
        for number, handler in self._replaced.items():
            if number != signal.SIGUSR1 and signal.getsignal(number) == self._note:
                signal.signal(number, handler)
        self._replaced = {}

    def _note(self, number: int, _: Any) -> None:
        self.received.add(number)


signals = _Signals()
