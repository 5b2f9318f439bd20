"""Keeps a data loader's workers alive while their rank saves. A scheduler signals every process of a job.

A worker that is spawned runs this file by its path, so it imports only the standard library and torch.
"""

import functools
import os
import signal
import sys
import weakref
from collections.abc import Callable
from typing import Any

_IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
# The loader itself ends a worker with SIGTERM, and now does so with a signal that no scheduler sends.
_ENDING = signal.SIGVTALRM
_ENDING_S = 1


def shelter_workers(module: Any) -> None:
    """Adapt `multiprocessing.process`, through which torch's loaders and torchdata's start their workers."""
    start = module.BaseProcess.start

    @functools.wraps(start)
    def start_sheltered(process: Any) -> None:
        loop = getattr(process, "_target", None)
        is_worker = getattr(loop, "__name__", "") == "_worker_loop" and loop.__module__.startswith("torch")
        if not is_worker:
            start(process)
            return
        process._target = ShelteredLoop(process._target)
        start(process)
        # A cycle would keep the worker's pipes open.
        handle: Any = weakref.proxy(process._popen)
        handle.terminate = lambda: _end(handle)

    module.BaseProcess.start = start_sheltered


def _end(handle: Any) -> None:
    handle._send_signal(_ENDING)
    # A worker that is stuck in native code never comes to its handler.
    if handle.wait(_ENDING_S) is None:
        handle.kill()


class ShelteredLoop:
    def __init__(self, loop: Callable[..., None]) -> None:
        self._loop = loop

    def __call__(self, *given: Any, **named: Any) -> None:
        handling: Any = sys.modules["torch.utils.data._utils.signal_handling"]
        set_handlers = handling._set_worker_signal_handlers

        def set_handlers_and_ours() -> None:
            set_handlers()
            for number in _IGNORED:
                # Unlike ignoring a signal, a handler is not passed on to the programs that the worker starts.
                signal.signal(number, lambda *_: None)
            signal.signal(_ENDING, lambda *_: os._exit(0))

        handling._set_worker_signal_handlers = set_handlers_and_ours
        self._loop(*given, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle this as a `runpy` call on our file, since a spawned worker cannot import this package by name."""
        code = "__import__('runpy').run_path(file)['ShelteredLoop'](loop)"
        return eval, (code, {"file": __file__, "loop": self._loop})
