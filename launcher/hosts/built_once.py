"""Builds folders such as environments once for each content, however many processes ask for them at the same time.

A host runs this before it has gptlaunch, so it must work in Python 3.6 with the standard library.
"""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Callable, Mapping, Sequence

from launcher.store.locks import lock_if_possible

_LAST_LINES = 30


class BuildError(Exception):
    """Holds the last words of a program that has failed."""


class Build:
    def __init__(self, folder: Path, lock: int, say: Callable[[str], None]) -> None:
        self.folder, self._lock, self._say = folder, lock, say

    def run(self, command: Sequence[object], env: Mapping[str, str], cwd: Path) -> None:
        lines = []
        # The program inherits the lock, so that if we are killed, the next build waits for it.
        with subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            env=dict(os.environ, **env),
            pass_fds=[self._lock],
        ) as process:
            try:
                for line in process.stdout or ():
                    lines.append(line.decode(errors="replace").rstrip())
                    # uv ends with a line for each package.
                    if not line.startswith(b" + "):
                        self._say(lines[-1])
                process.wait()
            finally:
                process.kill()
        if process.returncode:
            raise BuildError("\n".join(lines[-_LAST_LINES:]))


def build_once(target: Path, fill: Callable[[Build], None], say: Callable[[str], None]) -> None:
    """Make `target` a link to a folder that `fill` has filled, unless it already is one.

    An environment cannot be renamed. The link appears last and in one step, also where locks do not work.
    """
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_name(f".{target.name}.lock").open("a") as lock:
        try:
            is_alone = lock_if_possible(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another command that is building {target}.")
            is_alone = lock_if_possible(lock, fcntl.LOCK_EX)
        if target.exists():
            return
        # Some file systems lock only among one machine's processes, so another's draft may be in use.
        prefix = f".{target.name}.{os.uname().nodename}."
        for abandoned in target.parent.iterdir() if is_alone else ():
            if abandoned.name.startswith(prefix):
                shutil.rmtree(abandoned, ignore_errors=True)
        draft = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
        try:
            draft.chmod(target.parent.stat().st_mode & 0o7777)
            fill(Build(draft, lock.fileno(), say))
            if target.is_symlink() and not target.exists():
                target.unlink()
            with contextlib.suppress(FileExistsError):
                target.symlink_to(draft.name)
        finally:
            if target.resolve() != draft.resolve():
                shutil.rmtree(draft, ignore_errors=True)
