"""Has a host run a command that may launch something, leaves the run's handle here, and follows the command."""

import contextlib
import hashlib
import json
import os
import shlex
import shutil
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from launcher.problems import Failure, Refusal
from launcher.remote.errand import Errand
from launcher.remote.link import Link, linked
from launcher.remote.paths import Places
from launcher.remote.tickets import ticket_for
from launcher.store.code.history import History, ask_history
from launcher.store.files import first_free
from launcher.store.run.handle import HANDLE, Handle
from launcher.wire import LinkLost, Message


class Listener(Protocol):
    def note(self, text: str) -> None:
        """Show a line that is no part of the command's own output."""

    def warn(self, text: str) -> None: ...

    def on_handle(self, handle: Handle) -> None: ...

    def on_text(self, text: str, *, is_error: bool) -> None: ...


def look(host: str, words: list[str], listener: Listener, advice: str = "") -> int:
    """Run a command that needs no project and starts nothing, and return its exit code."""
    with linked(host, listener.note, lambda: advice) as link:
        link.arrive()
        link.wire.send("look", host=host, words=words)
        return _pass_on(link, listener, lambda home: None)


def _pass_on(link: Link, listener: Listener, on_under_way: Callable[[str], None]) -> int:
    while (message := link.receive())["kind"] != "exit":
        if message["kind"] == "under way":
            on_under_way(json.loads(message["text"]))
        else:
            listener.on_text(message["text"], is_error=message["kind"] == "err")
    return int(message["code"])


class Launch:
    def __init__(self, errand: Errand, listener: Listener, *, leaves_handle: bool) -> None:
        self._errand, self._listener, self._leaves_handle = errand, listener, leaves_handle
        self._may_have_begun = False
        self._handle: Handle | None = None
        # This handle was written ahead, in case the link is lost before the host has told of the run.
        self._ahead: Handle | None = None

    def run(self) -> int:
        errand, note, warn = self._errand, self._listener.note, self._listener.warn
        with (
            ticket_for(errand.host, os.getcwd(), list(errand.words)) as ticket,
            linked(errand.host, note, self._advise, warn=warn, with_frameworks=errand.needs_frameworks) as link,
        ):
            try:
                code = self._run(link, ticket)
            except (Refusal, Failure):
                self._forget(ticket)
                raise
            self._forget(ticket)
            with contextlib.suppress(LinkLost):
                link.wire.send("heard")
            return code

    def _forget(self, ticket: Path) -> None:
        ticket.unlink(missing_ok=True)
        if self._ahead and not self._handle:
            shutil.rmtree(self._ahead.path)

    def _run(self, link: Link, ticket: Path) -> int:
        errand = self._errand
        # ssh is connecting meanwhile.
        shipment = errand.shipment
        history = ask_history(errand.project) if shipment and shipment.is_whole else History(errand.project.root)
        listing = shipment.listing() if shipment else b""
        digest = hashlib.sha256(listing).hexdigest()
        places = errand.places(link.arrive()["home"])
        words = [errand.words[0], *map(places.word, errand.words[1:])]
        planned = self._planned_handle(places)
        is_partial = bool(shipment and not shipment.is_whole)
        sender = None if errand.handle else places.root
        link.wire.send(
            "launch", listing, ticket=ticket.name, folder=places.folder, sender=sender, is_partial=is_partial
        )
        if (answer := link.receive())["kind"] == "earlier try":
            self._listener.note(
                f"This command has already reached {errand.host}, and is not started twice. It printed:"
            )
        else:
            self._send_files(link, answer)
            if planned and not (planned.path / HANDLE).exists():
                self._ahead = planned
                planned.write()
            ticket.write_text(digest)
            self._may_have_begun = True
            self._order(link, words, places, history)
        self._may_have_begun = True
        has_changed = ticket.read_text() != digest

        def on_under_way(home: str) -> None:
            self._leave_handle(home, planned, places)
            # The user now knows of the run, so the same command again is meant as a new one.
            if self._handle:
                ticket.unlink(missing_ok=True)

        with _passing_on_interrupts(link):
            code = _pass_on(link, self._listener, on_under_way)
        if planned and not code and not self._handle:
            self._leave_handle(planned.home, planned, places)
        if errand.is_task and errand.words[0] != "eval" and not (code or self._leaves_handle):
            self._listener.note(f"That is on {errand.host}, where relative paths count from {places.absolute('.')}.")
        if has_changed:
            self._listener.warn(
                "That was with the project's files of that time, which have changed since. To use today's, stop what "
                "it has started, and give the command again."
            )
        return code

    def _send_files(self, link: Link, answer: Message) -> None:
        shipment = self._errand.shipment
        if not shipment:
            link.wire.send("end", gone=[])
            return
        if answer["kind"] == "held":
            # The job may use a file that an earlier command has sent, so those that may still travel are renewed.
            shipment.refresh(answer["names"])
            link.wire.send("listing", shipment.listing())
            answer = link.receive()
        shipment.send(link, answer["names"], answer["others"], self._listener.note)

    def _order(self, link: Link, words: list[str], places: Places, history: History) -> None:
        errand, shipment = self._errand, self._errand.shipment
        link.wire.send(
            "order",
            history.patch(shipment.left_out if shipment else ()),
            host=errand.host,
            words=words,
            workdir=places.workdir,
            variables=errand.variables(),
            checks=list(errand.checks(places)),
            commit=history.commit,
            is_dirty=history.is_dirty({*shipment.names} if shipment else ()),
            holds_folder=self._leaves_handle or bool(errand.stated["requirements"]),
        )

    def _planned_handle(self, places: Places) -> Handle | None:
        errand = self._errand
        if not (self._leaves_handle and (errand.out or errand.handle)):
            return None
        handle = Handle.around(errand.out) if errand.out else errand.handle
        if handle and handle.folder != places.folder:
            raise Refusal(f"{handle.path} stands for a run of {errand.host}:{handle.folder}. Give another --out.")
        if handle:
            self._listener.on_handle(handle)
            # A variant's folder lies inside its comparison's handle.
            return errand.handle_at(handle.path, handle.home, places) if (handle.path / HANDLE).exists() else None
        assert errand.out
        home = places.absolute(places.path(errand.out))
        path = places.handle_for(home) if errand.out.startswith(("/", "~/")) else Path(os.path.abspath(errand.out))
        if not _is_free_for(path, errand.host, home):
            raise Refusal(f"{path} would stand for the run on {errand.host}, and is taken. Give another --out.")
        return errand.handle_at(path, home, places)

    def _leave_handle(self, home: str, planned: Handle | None, places: Places) -> None:
        if not self._leaves_handle:
            return
        errand = self._errand
        path = places.handle_for(home)
        if planned:
            path = planned.path
        elif (known := Handle.around(path)) and known.home == home and not (path / HANDLE).exists():
            return
        elif not _is_free_for(path, errand.host, home):
            path = first_free(path.parent, f"{path.name}-")
        self._handle = errand.handle_at(path, home, places)
        self._handle.write()
        self._listener.on_handle(self._handle)
        self._listener.note(f"The run is in {errand.host}:{home}. Its handle here is {os.path.relpath(path)}.")

    def _advise(self) -> str:
        if self._handle:
            handle = shlex.quote(os.path.relpath(self._handle.path))
            return f"The job goes on. Follow it with: gptlaunch logs {handle} --follow"
        if self._may_have_begun:
            return "The command goes on over there. Give it again to see how it went: nothing is started twice."
        return ""


def _is_free_for(path: Path, host: str, home: str) -> bool:
    if handle := Handle.around(path):
        return (handle.host, handle.home) == (host, home)
    return not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir()))


@contextlib.contextmanager
def _passing_on_interrupts(link: Link) -> Iterator[None]:
    """Have Ctrl-C mean what it would over there. A closed terminal or a shutdown here ends only this process."""
    before = signal.signal(signal.SIGINT, lambda *_: link.wire.send("interrupt"))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
