"""Asks git for a project's commit and its uncommitted changes."""

import os
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from launcher.store.code.git import ask_git, names_in
from launcher.store.code.project import Project, holds_secret, is_named_as_secret


class History(NamedTuple):
    root: str
    commit: str | None = None
    # These tracked files differ from the commit.
    changed: Sequence[str] = ()
    untracked: Sequence[str] = ()

    def is_dirty(self, copied: Collection[str]) -> bool | None:
        return bool(self.changed or any(name in copied for name in self.untracked)) if self.commit else None

    def patch(self, left_out: Collection[str]) -> bytes:
        names = [name for name in self.changed if not (name in left_out or is_named_as_secret(name))]
        words = ("--literal-pathspecs", "diff", "--no-color", "--no-ext-diff", "--relative", "HEAD", "--")
        parts = [ask_git(self.root, *words, *names[first : first + 500]) or b"" for first in range(0, len(names), 500)]
        # The patch of a file that was removed has all of its old content.
        of_each_file = re.split(rb"(?m)^(?=diff --git )", b"".join(parts))
        return b"".join(part for part in of_each_file if not _is_secret_patch(part))


def ask_history(project: Project) -> History:
    answer = None if project.is_loose else ask_git(project.root, "rev-parse", "HEAD", "--show-prefix")
    if not answer:
        return History(project.root)
    commit, prefix = os.fsdecode(answer).split("\n")[:2]
    status = ask_git(project.root, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--", ".")
    is_tracked = {entry[3:].removeprefix(prefix): entry[:2] != "??" for entry in names_in(status or b"")}
    changed = [name for name in is_tracked if is_tracked[name]]
    return History(project.root, commit, changed, [name for name in is_tracked if not is_tracked[name]])


def _is_secret_patch(patch: bytes) -> bool:
    heading, _, rest = patch.partition(b"\n")
    return holds_secret(os.fsdecode(heading), rest.partition(b"\n@@")[2])
