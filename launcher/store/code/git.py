"""Asks git about a project. Without git, or outside a work tree, there is no answer."""

import os
import subprocess


def ask_git(folder: str, *words: str) -> bytes | None:
    # Under a git hook, these would name another repository.
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    command = ["git", "--no-optional-locks", "-C", folder, *words]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    except OSError:
        return None
    return None if done.returncode else done.stdout


def work_tree_around(folder: str) -> str | None:
    """Return the nearest folder with a `.git`. Git itself refuses to name one that another user owns."""
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return folder


def names_in(answer: bytes) -> list[str]:
    return os.fsdecode(answer).split("\0")[:-1]


def unignored_files(folder: str) -> list[str] | None:
    """Return the files that git tracks or would add. A submodule or a nested repository is one entry."""
    answer = ask_git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return list(dict.fromkeys(name.rstrip("/") for name in names_in(answer))) if answer else None
