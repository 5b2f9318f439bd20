"""Runs a command in a process of its own, and turns what it prints into messages."""

import contextlib
import json
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from launcher import under_way
from launcher.wire import Message, Wire

_POLL_S = 0.1


def forked(work: Callable[[], int], outputs: tuple[int, int] | None = None) -> int:
    """Start `work` in a session of its own, with no hold on the link, and return its process id."""
    if child := os.fork():
        return child
    _work_and_exit(work, outputs)


def _work_and_exit(work: Callable[[], int], outputs: tuple[int, int] | None) -> NoReturn:
    code = 1
    try:
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        for number, descriptor in enumerate((nothing, *(outputs or (nothing, nothing)))):
            os.dup2(descriptor, number)
        for descriptor in outputs or ():
            os.close(descriptor)
        code = work()
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(code)


class Command:
    def __init__(self, work: Callable[[], int]) -> None:
        (out, to_out), (err, to_err), (news, to_news) = os.pipe(), os.pipe(), os.pipe()

        def tell(path: str, goes_on: bool) -> None:
            os.write(to_news, json.dumps(path).encode() + b"\n")

        def run() -> int:
            for descriptor in (out, err, news):
                os.close(descriptor)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            under_way.listen(tell)
            return work()

        self.pid = forked(run, (to_out, to_err))
        for descriptor in (to_out, to_err, to_news):
            os.close(descriptor)
        # The news comes first, since the lines that follow it may name the run.
        self._kinds = {news: "under way", err: "err", out: "out"}

    def messages(self) -> Iterator[Message | None]:
        """Yield the command's messages, of which its exit code is the last, and None after each pause."""
        unfinished = dict.fromkeys(self._kinds, b"")
        code = None
        while True:
            has_printing = any(self._kinds[descriptor] != "under way" for descriptor in unfinished)
            # What the command has started may keep its pipes open.
            ready = select.select(list(unfinished), [], [], _POLL_S if code is None and has_printing else 0)[0]
            for descriptor in ready:
                more = os.read(descriptor, 2**16)
                lines, _, unfinished[descriptor] = (unfinished[descriptor] + (more or b"\n")).rpartition(b"\n")
                if lines or (more and b"\n" in more):
                    yield {"kind": self._kinds[descriptor], "text": lines.decode(errors="surrogateescape")}
                if not more:
                    del unfinished[descriptor]
            yield None
            if code is not None and not ready:
                yield {"kind": "exit", "code": code if code >= 0 else 128 - code}
                return
            if code is None and (ended := os.waitpid(self.pid, os.WNOHANG if has_printing else 0))[0]:
                code = os.waitstatus_to_exitcode(ended[1])


def run_while_linked(work: Callable[[], int], wire: Wire) -> None:
    """Run a command that only looks at a run. It ends with the link."""
    command, has_ended = Command(work), False
    try:
        for message in command.messages():
            if message:
                has_ended = message["kind"] == "exit"
                wire.send(**message)
            elif wire.has_more():
                wire.receive()
    finally:
        if not has_ended:
            with contextlib.suppress(ProcessLookupError):
                os.kill(command.pid, signal.SIGTERM)
