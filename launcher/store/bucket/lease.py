"""Gives a prefix one owner and one live writer, with nothing but objects that are created only if they are missing.

Each launch creates the next of `writers/1.json`, `writers/2.json` and so on, and rewrites it while it lives. A writer
that finds its successor's object has been replaced, and changes nothing more.
"""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from launcher.problems import Failure, Refusal
from launcher.store.bucket.documents import encoded, read_document
from launcher.store.bucket.note import Backlog, StoreNote
from launcher.store.bucket.records import holds_run
from launcher.store.objects import Bucket

RENEW_S = 5.0
# A writer that has been silent for this long may be replaced.
SILENCE_S = 30.0
OWNER, _WRITERS = "owner.json", "writers"
# A job for Kubernetes leaves these before it has a run.
SENT, SUBMISSION, LOSSES = "sent", "submission.json", "lost-pods.json"


class Replaced(Failure):
    """Reports that another launch has taken the run over."""


class Writer(NamedTuple):
    number: int
    token: str
    host: str
    out: str
    # This is the note of the queue's job that the writer runs in.
    submission: str | None = None
    # The other nodes of --node-rank connect to this port, and prove with the key that they can read the store.
    door: Mapping[str, Any] | None = None
    is_released: bool = False
    backlog: Backlog = Backlog()
    # This is by the store's clock.
    renewed_at: float = 0.0

    @classmethod
    def newest(cls, bucket: Bucket) -> "Writer | None":
        listed = bucket.list(_WRITERS)
        numbers = [int(Path(key).stem) for key in listed if Path(key).stem.isdecimal()]
        document = read_document(bucket, _key(max(numbers))) if numbers else None
        if document is None:
            return None
        renewed_at = listed[_key(max(numbers))].written_at
        return cls(**document)._replace(backlog=Backlog(*document["backlog"]), renewed_at=renewed_at)

    def seems_live(self) -> bool:
        """Judge by this machine's clock, with room for its being wrong. That is good enough to show, not to act on."""
        return not self.is_released and time.time() - self.renewed_at < 2 * SILENCE_S

    def has_written_from(self, run: Path) -> bool:
        note = StoreNote.of(run)
        return note is not None and note.role == "writer" and self.token in note.tokens


def _key(number: int) -> str:
    return f"{_WRITERS}/{number}.json"


def owner_of(bucket: Bucket) -> str | None:
    document = read_document(bucket, OWNER)
    return document["run_id"] if document else None


def try_writing(bucket: Bucket) -> float:
    """Write an object and delete it again. Return the time by the store's clock."""
    key = f"{_WRITERS}/trial-{os.urandom(8).hex()}"
    try:
        bucket.create(key, b"first")
        if bucket.create(key, b"second"):
            raise Refusal(
                f"{bucket.url} lets a conditional write replace an object, so two launches could write one run. "
                "Use a store that heeds If-None-Match."
            )
        entry = bucket.stat(key)
    finally:
        bucket.delete([key])
    return entry.written_at if entry else time.time()


def require_vacant(bucket: Bucket, run_id: str | None, is_dead: Callable[[Writer], bool]) -> Writer | None:
    """Refuse unless the run may write there now, and return the last writer. A `run_id` of None is a new run's.

    A writer that has just fallen silent is watched until it renews its lease or loses it, unless it `is_dead`.
    """
    owner = owner_of(bucket)
    # A launch that was killed before it had stored its job has left nothing to keep.
    if owner and owner != run_id and holds_run(bucket):
        raise Refusal(f"{bucket.url} holds another run. Continue it with --resume {bucket.url}, or name a new prefix.")
    if not owner and (
        {*bucket.list(is_deep=False), *bucket.folders()} - {_WRITERS, SENT, SUBMISSION, LOSSES, "inputs"}
    ):
        raise Refusal(f"--store {bucket.url} is not empty, and nothing is ever overwritten. Name a new prefix.")
    clock_s = try_writing(bucket) - time.monotonic()
    first = writer = Writer.newest(bucket)
    while writer and not (writer.is_released or is_dead(writer)):
        if writer != first:
            raise _taken(bucket, writer)
        if clock_s + time.monotonic() - writer.renewed_at > SILENCE_S:
            break
        time.sleep(RENEW_S / 10)
        writer = Writer.newest(bucket)
    return writer


def _taken(bucket: Bucket, writer: Writer) -> Refusal:
    return Refusal(f"{bucket.url} is being written from {writer.host}:{writer.out}. Stop that launch first.")


def known_dead(run: Path, submission: str | None) -> Callable[[Writer], bool]:
    """Return the test for a writer that this launch succeeds: in the same folder, or in the same job of a queue."""

    def is_dead(writer: Writer) -> bool:
        is_same_folder = writer.out == str(run) and writer.has_written_from(run)
        return is_same_folder or bool(submission and writer.submission == submission)

    return is_dead


class Lease:
    def __init__(self, bucket: Bucket, run: Path, run_id: str, submission: str | None) -> None:
        """Take the prefix for the run, or refuse. The caller must hold the run folder's lock."""
        self.bucket, self.run = bucket, run
        last = require_vacant(bucket, run_id, known_dead(run, submission))
        note = StoreNote.of(run)
        if last and not (note and last.token in note.tokens) and holds_run(bucket):
            raise Refusal(f"The run in {bucket.url} has gone on since it was checked. Give the command again.")
        number, backlog = (last.number + 1, last.backlog._replace(error=None)) if last else (1, Backlog())
        self.writer = Writer(number, os.urandom(8).hex(), os.uname().nodename, str(run), submission, backlog=backlog)
        # What the nodes still hold is part of this history only if no other launch has come in between.
        self.tokens = [*([last.token] if last else []), self.writer.token]
        self.note_backlog(backlog)
        if not bucket.create(_key(number), self._encoded()):
            raise _taken(bucket, Writer.newest(bucket) or self.writer)
        bucket.write(OWNER, encoded(run_id=run_id))

    def _encoded(self) -> bytes:
        return encoded(**self.writer._replace(renewed_at=time.time())._asdict())

    def note_backlog(self, backlog: Backlog) -> None:
        self.writer = self.writer._replace(backlog=backlog)
        StoreNote(self.bucket.url, "writer", self.tokens, backlog).write(self.run)

    def require_held(self) -> None:
        if self.bucket.stat(_key(self.writer.number + 1)):
            successor = Writer.newest(self.bucket) or self.writer
            raise Replaced(f"A launch on {successor.host} has taken {self.bucket.url} over, so this one has to end.")

    def renew(self, **changes: Any) -> None:
        self.writer = self.writer._replace(**changes)
        self.require_held()
        self.bucket.write(_key(self.writer.number), self._encoded())
