"""Sets what Linux knows of this process. It needs only the standard library."""

import ctypes
import signal

_SET_DEATH_SIGNAL, _SET_NAME = 1, 15


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_DEATH_SIGNAL, signal.SIGKILL)


def take_name(name: bytes) -> None:
    ctypes.CDLL(None).prctl(_SET_NAME, name)
