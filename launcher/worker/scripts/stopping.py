"""Holds a signal back until the training has reached a step at which it can save."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
_DEFAULTS = (signal.SIG_DFL, signal.default_int_handler)


class Stopped(SystemExit):
    """Ends the script, so that it does not take a half-trained model for a finished one."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number


class CutShort(BaseException):
    """Leaves an evaluation in which the ranks have agreed to stop."""


class Overdue(BaseException):
    """Leaves an evaluation, wherever it is, that has not come to the end of a batch since the signal."""


class _Signals:
    def __init__(self) -> None:
        self.received: set[int] = set()
        # The signal at which a training has saved and ended the script.
        self.stopped_by = 0
        self._replaced: dict[int, Any] = {}
        self._patience: threading.Timer | None = None
        self._is_overdue = False
        # multiprocessing ends a pool's workers with SIGTERM.
        os.register_at_fork(after_in_child=self.release)

    def unclaimed(self) -> list[int]:
        """Return the stop signals that still have their default handler. A script keeps any handler of its own."""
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
        if self._patience and self._is_overdue:
            self._patience = None
            raise Overdue
        self._begin_patience()

    @contextlib.contextmanager
    def interrupting(self, after_s: float) -> Iterator[None]:
        """Raise `Overdue` in the block if it is still running `after_s` seconds after a signal."""
        self._is_overdue = False
        self._patience = threading.Timer(after_s, self._interrupt)
        self._patience.daemon = True
        self._begin_patience()
        try:
            yield
        finally:
            self.end_patience()

    def end_patience(self) -> None:
        patience, self._patience = self._patience, None
        if patience:
            patience.cancel()

    def _begin_patience(self) -> None:
        if self._patience and self.received and self._patience.ident is None:
            # A second signal may come while the timer starts.
            with contextlib.suppress(RuntimeError):
                self._patience.start()

    def _interrupt(self) -> None:
        self._is_overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, min(self.received))


signals = _Signals()
