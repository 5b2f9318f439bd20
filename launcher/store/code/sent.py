"""Remembers the project that `--on` has sent to this process. Here it has no git history, and lies among outputs."""

from typing import NamedTuple


class SentProject(NamedTuple):
    # This is what the sender calls this machine.
    host: str
    root: str
    names: list[str]
    commit: str | None
    is_dirty: bool | None
    patch: bytes


_received: SentProject | None = None


def receive(project: SentProject) -> None:
    global _received
    _received = project


def received() -> SentProject | None:
    return _received


def received_at(root: str) -> SentProject | None:
    return _received if _received and _received.root == root else None
