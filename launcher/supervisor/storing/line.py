"""Carries calls and news between the supervisor and one node, over an ssh connection or a socket."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from launcher.problems import Failure, Refusal
from launcher.store.bucket.disk import SaveGone
from launcher.store.files import reason
from launcher.store.objects import ObjectGone, StoreError
from launcher.supervisor.remote import route
from launcher.wire import LinkLost, Message, Wire

# These errors keep their kind on the way. The first that fits is taken.
_ERRORS = (SaveGone, ObjectGone, StoreError, Failure)


class LineLost(Failure):
    """Reports that a node no longer answers."""


class Line:
    def __init__(self, name: str, wire: Wire, hang_up: Callable[[], None], on_news: Callable[[Message], None]) -> None:
        """Take `hang_up`, which ends the connection so that a blocked read or write returns."""
        self.name, self.is_lost = name, False
        self._wire, self._hang_up, self._on_news = wire, hang_up, on_news
        self._sending, self._numbers = threading.Lock(), itertools.count()
        self._answers: dict[int, queue.SimpleQueue[Message | None]] = {}
        wire.patience_s = route.SILENCE_S + 2 * route.BEAT_S

    def open(self) -> "Line":
        for work in (self._read_on, self._beat):
            threading.Thread(target=work, daemon=True).start()
        return self

    def tell(self, kind: str, body: bytes = b"", **values: Any) -> None:
        with self._sending, contextlib.suppress(LinkLost):
            if not self.is_lost:
                self._wire.send(kind, body, **values)

    def ask(self, method: str, *arguments: Any) -> Any:
        number, answers = next(self._numbers), queue.SimpleQueue[Message | None]()
        self._answers[number] = answers
        self.tell("call", number=number, method=method, arguments=arguments)
        answer = None if self.is_lost and answers.empty() else answers.get()
        del self._answers[number]
        if answer is None:
            raise LineLost(f"Contact with {self.name} was lost.")
        if "error" in answer:
            raise _ERRORS[answer["error"]](f"On {self.name}: {answer['text']}")
        return answer["result"]

    def answer(self, call: Message, method: Callable[..., Any]) -> None:
        try:
            self.tell("answer", number=call["number"], result=method(*call["arguments"]))
        except Exception as error:
            kind = next((place for place, kind in enumerate(_ERRORS) if isinstance(error, kind)), -1)
            self.tell("answer", number=call["number"], error=kind, text=describe_error(error))

    def _read_on(self) -> None:
        try:
            with contextlib.suppress(LinkLost, OSError, ValueError):
                while True:
                    message = self._wire.receive()
                    if message["kind"] == "answer":
                        self._answers[message["number"]].put(message)
                    elif message["kind"] != "beat":
                        self._on_news(message)
        finally:
            self.close()

    def _beat(self) -> None:
        while not self.is_lost:
            self.tell("beat")
            time.sleep(route.BEAT_S)

    def close(self) -> None:
        self.is_lost = True
        with contextlib.suppress(OSError):
            self._hang_up()
        for answers in list(self._answers.values()):
            answers.put(None)


def describe_error(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{error.filename or 'A file'} cannot be used: {reason(error)}."
    return str(error) if isinstance(error, Failure | Refusal) else repr(error)
