"""The program that `deepspeed` and `torchrun` start for each rank: `boot.py MODULE`.

It forks. The child does the work, with its output in the rank's log. The parent stays tiny, so it can always
write down how the child ended, and end the child when the supervisor is gone.

It is run by path, with only the standard library, so that it works in any interpreter and from any folder.
"""

import contextlib
import gc
import importlib.util
import json
import os
import select
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)


class Rank:
    def __init__(self) -> None:
        self.number = int(os.environ.get("RANK", 0))
        self.folder = Path(os.environ["GPTLAUNCH_JOB"]).parent
        self.log = self.folder / "logs" / f"rank-{self.number}.log"
        self.record = self.folder / ".control" / f"exit-{self.number}.json"
        self.is_supervised = "GPTLAUNCH_SUPERVISED" in os.environ
        for path in (self.log, self.record):
            path.parent.mkdir(exist_ok=True)
        self.record.unlink(missing_ok=True)

    def write_record(self, **details: Any) -> None:
        draft = self.record.with_suffix(".part")
        with contextlib.suppress(OSError):
            draft.write_text(json.dumps({"rank": self.number, "time": time.time(), **details}))
            draft.replace(self.record)


def work(rank: Rank, module: str) -> None:
    _die_with_parent()
    # Its own group, so that whatever it starts can be ended with it.
    os.setpgid(0, 0)
    log = os.open(rank.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    _prepare_environment()
    try:
        # Importing a framework makes a million objects that live for ever; scanning them again and again takes seconds.
        gc.disable()
        importlib.import_module(module).main()
        # Tearing them down takes seconds too.
        sys.stdout.flush()
        os._exit(0)
    except Exception as error:
        explained = type(error).__module__ == "launcher.job.problems"
        message = str(error) if explained else "".join(traceback.format_exception_only(error)).strip()
        # Before the traceback, and so before the other ranks see this one's connections close.
        rank.write_record(code=1, error=message[:4000], explained=explained)
        with contextlib.suppress(OSError):
            traceback.print_exc()
        # A normal exit can wait for ever on collectives that will never finish.
        os._exit(1)


def _die_with_parent() -> None:
    if sys.platform == "linux":
        import ctypes

        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def _prepare_environment() -> None:
    # The deepspeed launcher overwrites the choice of GPUs with 0, 1, ...
    if "GPTLAUNCH_VISIBLE_DEVICES" in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["GPTLAUNCH_VISIBLE_DEVICES"]
    if "GPTLAUNCH_SIDE_PACKAGES" in os.environ:
        sys.path.insert(0, os.environ["GPTLAUNCH_SIDE_PACKAGES"])
    # Only our own package is taken from here. Its neighbours may belong to another interpreter.
    spec = importlib.util.spec_from_file_location("launcher", Path(__file__).parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["launcher"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["launcher"])


def watch(rank: Rank, child: int) -> int:
    for number in _FORWARDED:
        signal.signal(number, lambda received, _: _signal(os.kill, child, received))
    parent = os.getppid()
    # The supervisor holds the other end of standard input and never writes, so it is readable only once that is gone.
    lifeline = [0] if rank.is_supervised else []
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if select.select(lifeline, [], [], 0.05)[0] or os.getppid() != parent:
            _signal(os.killpg, child, signal.SIGKILL)
            _signal(os.kill, child, signal.SIGKILL)
            return 1
    _signal(os.killpg, child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(ended[1])
    if not rank.record.exists():
        rank.write_record(code=code)
    if code:
        print(f"Rank {rank.number} ended with code {code}; its output is in {rank.log}", file=sys.stderr)
    return code if code >= 0 else 128 - code


def _signal(send: Any, target: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        send(target, number)


if __name__ == "__main__":
    this_rank = Rank()
    if child_pid := os.fork():
        sys.exit(watch(this_rank, child_pid))
    work(this_rank, sys.argv[1])
