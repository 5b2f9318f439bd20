"""Brings a project's folder on this host up to date. It never loses a file that was made or changed here."""

import contextlib
import fcntl
import filecmp
import glob
import hashlib
import json
import os
import shutil
import time
import zlib
from pathlib import Path
from typing import Any

from launcher.job.hosts import name_some
from launcher.migrations import Format
from launcher.problems import Refusal
from launcher.store.files import first_free, write_whole
from launcher.store.locks import lock_if_possible
from launcher.wire import Message, Wire


def _stamp(path: str | Path) -> list[int] | None:
    try:
        facts = os.lstat(path)
    except OSError:
        return None
    return [facts.st_size, facts.st_mtime_ns]


class ProjectFolder:
    def __init__(self, path: str, wire: Wire) -> None:
        self._wire = wire
        if not os.path.exists(path):
            os.makedirs(path, 0o700, exist_ok=True)
        self.path = os.path.realpath(path)
        self._own = Path(self.path, ".gptlaunch")
        self._incoming = self._own / "incoming"
        self._incoming.mkdir(parents=True, exist_ok=True)
        if not (self._own / ".gitignore").exists():
            (self._own / ".gitignore").write_text("*\n")
        # A run takes its own copy before the next submission may change the folder.
        self.lock = os.open(self._own / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            lock_if_possible(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            wire.send("note", text="Waiting for another submission of this project to get under way.")
            lock_if_possible(self.lock, fcntl.LOCK_EX)
        # Each file has what the sender said of it, and its stamp here.
        self._known: dict[str, list[Any]] = {}
        self._sender: str | None = None
        with contextlib.suppress(OSError, ValueError, KeyError):
            saved = json.loads((self._own / "sent.json").read_bytes())
            Format.SENT_FILES.require(saved["format"], self._own / "sent.json")
            self._known, self._sender = saved["files"], saved["project"]
        self._aside: Path | None = None
        self._set_aside: list[str] = []

    def update(self, listing: Message) -> list[str]:
        """Take in what differs, and return the project's names. Nothing changes until all of it has arrived."""
        if self._sender and listing["sender"] not in (None, self._sender):
            raise Refusal(
                f"{self.path} holds the files of another project, {self._sender}, which its jobs may need. Name "
                f"another folder with --on HOST:FOLDER, or take this one over by removing {self._own / 'sent.json'}."
            )
        self._sender = self._sender or listing["sender"]
        if listing["is_partial"]:
            self._wire.send("held", names=list(self._known))
            listing = self._wire.receive()
        offered: dict[str, Any] = json.loads(zlib.decompress(listing["body"])) if listing["body"] else {}
        stale = [name for name in offered if self._known.get(name) != [offered[name], _stamp(f"{self.path}/{name}")]]
        wanted = [name for name in stale if isinstance(offered[name], list) and not self._draft(name, offered).exists()]
        self._wire.send("wanted", names=wanted, others=[name for name in self._known if name not in offered])
        while (message := self._wire.receive())["kind"] == "file":
            content = zlib.decompress(message["body"])
            draft = self._draft(message["name"], offered)
            write_whole(draft, content, durably=False)
        for name in message["gone"]:
            offered.pop(name, None)
            if (known := self._known.pop(name, None)) is not None:
                self._remove(name, known[1])
        for name in filter(offered.__contains__, stale):
            self._place(name, offered)
        if stale or message["gone"]:
            document = {"format": Format.SENT_FILES.version, "project": self._sender, "files": self._known}
            write_whole(self._own / "sent.json", json.dumps(document).encode(), durably=False)
            shutil.rmtree(self._incoming)
        if self._set_aside:
            text = f"{name_some(self._set_aside)} had other content there, which is now in {self._aside}."
            self._wire.send("warning", text=text)
        return list(offered)

    def _draft(self, name: str, offered: dict[str, Any]) -> Path:
        return self._incoming / hashlib.sha256(ascii([name, offered[name]]).encode()).hexdigest()[:32]

    def _remove(self, name: str, stamp: list[int]) -> None:
        path = Path(self.path, name)
        if _stamp(path) == stamp:
            path.unlink()
        elif os.path.lexists(path):
            self._move_aside(name)
        # An empty folder would still be imported as a package.
        with contextlib.suppress(OSError):
            for folder in Path(name).parents[:-1]:
                shutil.rmtree(self.path / folder / "__pycache__", ignore_errors=True)
                (self.path / folder).rmdir()

    def _place(self, name: str, offered: dict[str, Any]) -> None:
        """Put a file or a link in its place. A link is offered as its target, and a file as its size, time and mode."""
        path, draft = Path(self.path, name), self._draft(name, offered)
        is_ours = name in self._known and self._known[name][1] == _stamp(path)
        if isinstance(offered[name], str):
            # Where this host has data of its own in place of a link, that is what is meant here.
            if os.path.lexists(path) and not is_ours:
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.symlink_to(offered[name])
        else:
            if not (path.is_file() and filecmp.cmp(path, draft, shallow=False)):
                if os.path.lexists(path) and not is_ours:
                    self._move_aside(name)
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.is_symlink():
                    path.unlink()
                shutil.move(draft, path)
                # Python tells by whole seconds whether its bytecode is current.
                for compiled in path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc"):
                    compiled.unlink(missing_ok=True)
            path.chmod(offered[name][2])
        self._known[name] = [offered[name], _stamp(path)]

    def _move_aside(self, name: str) -> None:
        self._aside = self._aside or first_free(self._own / "replaced", time.strftime("%Y%m%d-"))
        (self._aside / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(f"{self.path}/{name}", self._aside / name)
        self._set_aside.append(name)
