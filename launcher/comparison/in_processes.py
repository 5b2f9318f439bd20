"""Spreads the writing of many run folders over processes. Threads would spend their time waiting for each other."""

import contextlib
import multiprocessing
import signal
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from launcher.problems import Failure

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_PROCESSES = 4
_ITEMS_EACH = 8
_CLEAN_UP_S = 5


def map_in_processes(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Return the result for each item. Only results are pickled, and the others inherit what the first has cached.

    The standard pools will not do: one hangs if a worker is killed, and the other's workers hang if the parent is.
    `work` must not use a library's threads, which a forked process lacks.
    """
    results, rest = [*map(work, items[:1])], items[1:]
    count = min(_MOST_PROCESSES, len(rest) // _ITEMS_EACH)
    if count < 2:
        return [*results, *map(work, rest)]
    context, pipes = multiprocessing.get_context("fork"), []
    with contextlib.ExitStack() as stack:
        for number in range(count):
            reading, writing = context.Pipe(duplex=False)
            share = rest[number * len(rest) // count : (number + 1) * len(rest) // count]
            pipes.append(stack.enter_context(reading))
            process = context.Process(target=_work_through, args=(work, share, writing, pipes))
            with writing:
                process.start()
            stack.callback(_end, process)
        try:
            answers = [pipe.recv() for pipe in pipes]
        except EOFError:
            raise Failure("A process that wrote run folders was killed. Give the command again.") from None
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
        results += answer
    return results


def _end(process: BaseProcess) -> None:
    process.terminate()
    process.join(_CLEAN_UP_S)
    process.kill()
    process.join()


def _work_through(work: Callable[[Any], Any], share: Sequence[Any], pipe: Connection, others: list[Connection]) -> None:
    # The parent ends its workers itself, and their pipes break if it is killed.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for other in others:
        other.close()
    try:
        pipe.send([*map(work, share)])
    except Exception as error:
        # A traceback is not pickled.
        error.add_note(traceback.format_exc())
        pipe.send(error)
