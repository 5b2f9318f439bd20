"""Runs as the first process of a job on each node, so that no descendant can escape: `reaper.py REPORT COMMAND...`.

Linux hands it every descendant whose parent has ended, even one in a session of its own. It writes the command's exit
code to the descriptor REPORT. It kills every descendant once its standard input closes, as when gptlaunch is killed.

It is run by path, with only the standard library, so that it starts in a few milliseconds.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time

_SET_CHILD_SUBREAPER = 36
# This gives the ranks' own parents, which see the same pipe close, time to write the run's status.
_LAST_WORDS_S = 3
_DEATH_LIMIT_S = 30


class Reaper:
    def __init__(self, report: int, command: list[str]) -> None:
        os.set_inheritable(report, False)
        self._report = report
        restored = (signal.SIGPIPE, signal.SIGXFSZ)
        # Slurm signals every process of a step, and DeepSpeed's launcher would kill its ranks 30 seconds later,
        # whatever the grace. So these are blocked for the launcher, and each rank unblocks them for itself.
        blocked = (signal.SIGTERM, signal.SIGUSR1) if "SLURM_JOB_ID" in os.environ else ()
        self._launcher: int | None = os.posix_spawnp(
            command[0], command, os.environ, setsigdef=restored, setsigmask=blocked
        )

    def reap(self) -> bool:
        """Reap the children that have ended, and return whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._launcher:
                self._launcher = None
                with contextlib.suppress(BrokenPipeError):
                    os.write(self._report, str(os.waitstatus_to_exitcode(status)).encode())

    def wait_until_abandoned(self) -> None:
        while not select.select([0], [], [], 0.05)[0]:
            self.reap()
        deadline = time.monotonic() + _LAST_WORDS_S
        # The launcher of a later attempt is a warm process's child.
        while self.reap() and (self._launcher or "GPTLAUNCH_WARM" in os.environ) and time.monotonic() < deadline:
            time.sleep(0.02)

    def end_all(self) -> None:
        """Kill all descendants, a generation at a time: the children of those that we kill become ours."""
        deadline = time.monotonic() + _DEATH_LIMIT_S
        while self.reap() and time.monotonic() < deadline:
            for pid in _children():
                # A process that was started through sudo is beyond our reach.
                with contextlib.suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                # The parent's id follows the state, after a name that may hold anything.
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        if parent == os.getpid():
            children.append(int(name))
    return children


def main() -> None:
    # Slurm signals every process of a job. A handler, unlike ignoring the signal, is not handed on to the command.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    reaper = Reaper(int(sys.argv[1]), sys.argv[2:])
    reaper.wait_until_abandoned()
    reaper.end_all()


if __name__ == "__main__":
    main()
