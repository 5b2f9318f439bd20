"""The program that `deepspeed` and `torchrun` start for each rank: `boot.py MODULE` or `boot.py script FILE -- ARGS`.

It forks. The child does the work, with its output in the rank's log. The parent stays tiny, so it can always
write down how the child ended, and end the child when the supervisor is gone.

It is run by path, with only the standard library, so that it works in any interpreter and from any folder.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib.machinery
import importlib.util
import json
import mmap
import os
import resource
import runpy
import select
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
# How native code dies while Python exits, and how we end a wait to close process groups.
_TEARDOWN_SIGNALS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGALRM)
_CLOSING_S = 60
_RECORD_BYTES = 8192
_MOST_OPEN_FILES = 2**20


class Rank:
    def __init__(self) -> None:
        self.number = os.environ.get("RANK", "0")
        self.folder = Path(os.environ["GPTLAUNCH_JOB"]).parent
        self.log = self.folder / "logs" / f"rank-{self.number}.log"
        self.record = self.folder / ".control" / f"exit-{self.number}.json"
        self.is_supervised = "GPTLAUNCH_SUPERVISED" in os.environ
        for path in (self.log, self.record):
            path.parent.mkdir(exist_ok=True)
        # Earlier attempts wrote to the same log, and their errors are not this one's.
        self.log_offset = self.log.stat().st_size if self.log.exists() else 0
        # One byte that parent and child share: whether the script has run to its end.
        self.has_finished = mmap.mmap(-1, 1)
        self._draft = self.record.with_suffix(".part")
        if self.is_supervised:
            self.record.unlink(missing_ok=True)
            # Room for the record is taken now, since a full disk is one of the things that it has to tell.
            with contextlib.suppress(OSError):
                self._draft.write_bytes(bytes(_RECORD_BYTES))

    def note_ending(self, state: str, error: str) -> None:
        """For when there is no supervisor to do it."""
        status = self.folder / "status.json"
        draft = status.with_name(f".status.{os.getpid()}.part")
        with contextlib.suppress(OSError, ValueError):
            before = json.loads(status.read_text())
            if before["state"] == "running" and (self.is_supervised or not self._is_run_locked()):
                draft.write_text(json.dumps(before | {"state": state, "error": error}, indent=2))
                draft.replace(status)

    def _is_run_locked(self) -> bool:
        try:
            with self.record.with_name("lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def write_record(self, **details: Any) -> None:
        """Only for our own supervisor. By hand, the folder may be a live job's, which would take it for its rank's."""
        if not self.is_supervised:
            return
        record = {"rank": self.number, "time": time.time(), "log_offset": self.log_offset, **details}
        with contextlib.suppress(OSError):
            with open(os.open(self._draft, os.O_WRONLY | os.O_CREAT, 0o666), "w") as draft:
                draft.write(json.dumps(record))
                draft.truncate()
            self._draft.replace(self.record)


def work(rank: Rank, target: list[str]) -> None:
    _die_with_parent()
    # Its own group, so that whatever it starts can be ended with it.
    os.setpgid(0, 0)
    terminal = os.dup(2)
    log = os.open(rank.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    _prepare_environment()
    try:
        if target[0] == "script":
            _see_script_through(rank, target[1], target[3:])
        else:
            _run_our_module(target[0])
    except Exception as error:
        explained = type(error).__module__ == "launcher.problems"
        message = str(error) if explained else "".join(traceback.format_exception_only(error)).strip()
        # Before the traceback, and so before the other ranks see this one's connections close.
        rank.write_record(code=1, error=message[:4000], explained=explained, may_pass=hasattr(error, "may_pass"))
        with contextlib.suppress(OSError):
            if not rank.is_supervised:
                os.write(terminal, f"Rank {rank.number} failed: {message}\n".encode(errors="replace"))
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
    # Gloo opens a connection to every other rank, and the usual limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_OPEN_FILES)), hard))


def _run_our_module(module: str) -> None:
    # Only our own package is taken from here. Its neighbours may belong to another interpreter.
    spec = importlib.util.spec_from_file_location("launcher", Path(__file__).parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["launcher"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["launcher"])
    # Importing a framework makes a million objects that live for ever. Scanning them again and again takes
    # seconds, and so does tearing them down.
    gc.disable()
    importlib.import_module(module).main()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(0)


def _see_script_through(rank: Rank, script: str, arguments: list[str]) -> None:
    """Process groups that are left open can abort Python while it exits, long after the script has done its work."""
    own_process = os.getpid()

    def note_finish() -> None:
        if os.getpid() == own_process:
            rank.has_finished[0] = 1

    def close_groups() -> None:
        if os.getpid() == own_process and rank.has_finished[0]:
            _close_process_groups()

    # Exit handlers run in reverse, once the script's threads have ended. Its own may still need the groups.
    atexit.register(close_groups)
    try:
        _run_script(script, arguments)
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    atexit.register(note_finish)


def _close_process_groups() -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        # Closes the files that the script left open, in case we get no further.
        gc.collect()
        # NCCL may wait here for the other ranks.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_CLOSING_S)
        distributed.destroy_process_group()
        signal.alarm(0)


def _run_script(script: str, arguments: list[str]) -> None:
    """As `python FILE` or `python -m MODULE` would."""
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        sys.meta_path.insert(0, _AdaptDeepSpeed())
    sys.argv = [script, *(os.environ["LOCAL_RANK"] if word == "{local_rank}" else word for word in arguments)]
    if script.startswith("/"):
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
        runpy.run_path(script, run_name="__main__")
    else:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(script, run_name="__main__", alter_sys=True)


class _AdaptDeepSpeed:
    """Applies the CPU adaptations if and when a script imports DeepSpeed."""

    def find_spec(self, name: str, *_: Any) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "deepspeed" else None
        if spec:
            load = spec.loader.exec_module

            def load_and_adapt(module: Any) -> None:
                load(module)
                runpy.run_path(str(Path(__file__).parent / "engines" / "deepspeed_cpu.py"))["adapt_to_cpu"]()

            spec.loader.exec_module = load_and_adapt
        return spec


def watch(rank: Rank, child: int, is_script: bool) -> int:
    for number in _FORWARDED:
        signal.signal(number, lambda received, _: _signal(os.kill, child, received))
    parent = os.getppid()
    # The supervisor holds the other end of standard input and never writes, so it is readable only once that is gone.
    lifeline = [0] if rank.is_supervised else []
    # The built-in trainer looks for a stop request itself. A script gets it as the signal that it was.
    stop_request = rank.record.with_name("stop") if is_script and rank.is_supervised else None
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if stop_request and stop_request.exists():
            _signal(os.kill, child, int(stop_request.read_text() or signal.SIGTERM))
            stop_request = None
        is_abandoned = bool(select.select(lifeline, [], [], 0.05)[0])
        if is_abandoned or os.getppid() != parent:
            _signal(os.killpg, child, signal.SIGKILL)
            _signal(os.kill, child, signal.SIGKILL)
            if is_abandoned or not rank.is_supervised:
                rank.note_ending("interrupted", "The process that launched the ranks was killed.")
            return 1
    _signal(os.killpg, child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(ended[1])
    if rank.has_finished[0] and -code in _TEARDOWN_SIGNALS:
        rank.write_record(code=0, teardown_signal=-code)
        return 0
    if not rank.record.exists():
        rank.write_record(code=code)
    if code and not rank.is_supervised:
        error = f"Rank {rank.number} ended with code {code}. Its output is in {rank.log}"
        print(error, file=sys.stderr)
        rank.note_ending("failed", error)
    return code if code >= 0 else 128 - code


def _signal(send: Any, target: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        send(target, number)


if __name__ == "__main__":
    this_rank = Rank()
    if child_pid := os.fork():
        sys.exit(watch(this_rank, child_pid, is_script=sys.argv[1] == "script"))
    work(this_rank, sys.argv[1:])
