"""Writes users' projects, with git and without."""

import subprocess
import textwrap
from pathlib import Path


def write(files, root="."):
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(textwrap.dedent(text))


def git(*words, folder="."):
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.com", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True, text=True).stdout


def commit_all(folder="."):
    git("init", "-q", folder=folder)
    git("add", "-A", folder=folder)
    git("commit", "-qm", "All", folder=folder)
    return git("rev-parse", "HEAD", folder=folder).strip()


def copied(run="run"):
    code = Path(run, "code")
    return sorted(str(path.relative_to(code)) for path in code.rglob("*") if path.is_file() or path.is_symlink())
