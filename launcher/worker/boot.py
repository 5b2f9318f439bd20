"""Runs one rank. `deepspeed` and `torchrun` start it as `boot.py MODULE` or `boot.py script FILE -- ARGS`.

It forks. The child does the work, with its output in the rank's log. The parent stays tiny, so it can always
write down how the child ended, and end the child when the supervisor is gone. In a warm start, the child is forked by
a warm process, which is `boot.py warm ...`, and the launcher is run as `boot.py launcher ...`.

It is run by path, with only the standard library, so that it works in any interpreter and from any folder.
"""

import contextlib
import gc
import importlib.util
import json
import mmap
import os
import resource
import select
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
# Native code may abort or segfault while Python exits. SIGALRM is our time limit on closing the process groups.
_TEARDOWN_SIGNALS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGALRM)
CLOSING_S = 60
_LINGERING_S = 30
_RECORD_BYTES = 8192
_MOST_OPEN_FILES = 2**20


def _load_module(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


if "GPTLAUNCH_LENT" in os.environ:
    sys.path.append(os.environ["GPTLAUNCH_LENT"])
_watching = _load_module("_gptlaunch_watching", Path(__file__).with_name("control_watcher.py"))


class Rank:
    def __init__(self, shared: Sequence[int] = ()) -> None:
        """Take the descriptors that the parent has `shared`, in a child that a warm process has forked."""
        self.number = os.environ.get("RANK", "0")
        self.folder = Path(os.environ["GPTLAUNCH_JOB"]).parent
        self.log = self.folder / "logs" / f"rank-{self.number}.log"
        self.record = self.folder / ".control" / f"exit-{self.number}.json"
        self.is_supervised = "GPTLAUNCH_SUPERVISED" in os.environ
        for path in (self.log, self.record):
            path.parent.mkdir(exist_ok=True)
        # Earlier attempts wrote to the same log, and their errors are not this one's.
        self.log_offset = self.log.stat().st_size if self.log.exists() else 0
        # Bytes that parent and child share: whether the work is done, and at which signal a script stopped.
        self._map_bytes(shared[0] if shared else -1)
        self.stack_line = _watching.StackLine(shared[1:])
        self.terminal = 2
        self._draft = self.record.with_suffix(".part")
        if self.is_supervised and not shared:
            self.record.unlink(missing_ok=True)
            # Reserve room for the record now, since it may have to report a full disk.
            with contextlib.suppress(OSError):
                self._draft.touch(0o600)
                self._draft.write_bytes(bytes(_RECORD_BYTES))

    def _map_bytes(self, descriptor: int) -> None:
        both = memoryview(mmap.mmap(descriptor, 2))
        self.has_finished, self.stopped_by = both[:1], both[1:]

    @contextlib.contextmanager
    def sharing(self) -> Iterator[list[int]]:
        """Yield the descriptors by which a child that we do not fork ourselves has all that it would inherit."""
        import tempfile

        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            os.posix_fallocate(file.fileno(), 0, 2)
            self._map_bytes(file.fileno())
            yield [file.fileno(), *self.stack_line.childs_ends]

    def note_ending(self, state: str, error: str | None) -> None:
        """Write the run's final state to `status.json`, for when there is no supervisor to do it."""
        status = self.folder / "status.json"
        draft = status.with_name(f".status.{os.getpid()}.part")
        with contextlib.suppress(OSError, ValueError):
            before = json.loads(status.read_text())
            if before["state"] == "running" and (self.is_supervised or not self.is_run_locked()):
                now = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime())
                draft.write_text(json.dumps(before | {"state": state, "error": error, "ended_at": now}, indent=2))
                draft.replace(status)

    def is_run_locked(self) -> bool:
        return bool(_stdlib_module("store.liveness").is_claimed(self.record.parent))

    def fail(self, message: str) -> NoReturn:
        """End the work with an error that the message fully explains."""
        self.end_with_error(message, explained=True)

    def end_with_error(self, message: str, error: Exception | None = None, *, explained: bool) -> NoReturn:
        # Write the record before the traceback, and so before the other ranks see this one's connections close.
        self.write_record(code=1, error=message[:4000], explained=explained, may_pass=hasattr(error, "may_pass"))
        with contextlib.suppress(OSError):
            if not self.is_supervised:
                os.write(self.terminal, f"Rank {self.number} failed: {message}\n".encode(errors="replace"))
            sys.stdout.flush()
            if error:
                traceback.print_exception(error)
            elif not self.record.exists():
                print(message, file=sys.stderr, flush=True)
        # A normal exit can wait for ever on collectives that will never finish.
        os._exit(1)

    def leave_sign(self, name: str) -> None:
        """Create an empty file whose existence tells the supervisor something."""
        if self.is_supervised:
            with contextlib.suppress(OSError):
                self.record.with_name(name).touch()

    def close_process_groups(self) -> None:
        """Close the process groups within a time limit, since NCCL may wait here for ever."""
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(CLOSING_S)
            distributed.destroy_process_group()
            signal.alarm(0)

    def write_record(self, **details: Any) -> None:
        """Write this rank's exit record, but only if a supervisor launched it.

        When `launch.sh` is run by hand, the folder may belong to a live job, which would take the record for its own.
        """
        if not self.is_supervised:
            return
        record = {"rank": self.number, "time": time.time(), "log_offset": self.log_offset, **details}
        with contextlib.suppress(OSError):
            with open(os.open(self._draft, os.O_WRONLY | os.O_CREAT, 0o600), "w") as draft:
                draft.write(json.dumps(record))
                draft.truncate()
            self._draft.replace(self.record)


class Child:
    def __init__(self, pid: int) -> None:
        self.pid = pid

    def poll(self) -> int | None:
        ended_pid, status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if ended_pid else None


def run(target: list[str]) -> int:
    """Fork, and return the exit code in both the parent and the child."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
    rank = Rank()
    # The deepspeed launcher overwrites the choice of GPUs with 0, 1, ...
    if "GPTLAUNCH_VISIBLE_DEVICES" in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["GPTLAUNCH_VISIBLE_DEVICES"]
    copier = None
    if target[0] == "script":
        copier = _stdlib_module("worker.scripts.copier").Copier(rank, _load_our_package)
    if child := _fork_warm(rank, target):
        return watch(rank, child, copier)
    if pid := os.fork():
        return watch(rank, Child(pid), copier)
    _stdlib_module("worker.parentage").die_with_parent()
    _prepare_process()
    attach(rank)
    if copier:
        copier.wait_for_claim()
    work(rank, target)
    return 0


def _fork_warm(rank: Rank, target: list[str]) -> Any:
    """Return a warm process's fork that runs the rank, or None if it has to start cold."""
    client = _stdlib_module("worker.warm.client")
    if not (rank.is_supervised and client.VARIABLE in os.environ and client.can_be_warm(target)):
        return None
    try:
        with rank.sharing() as descriptors:
            child = client.fork(client.RANKS, target, descriptors)
        note = child.note
    except (client.Cold, OSError) as reason:
        child, note = None, f"Cold start, since {reason}."
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"gptlaunch: {note}", file=sys.stderr)
    return child


def keep_warm(kind: str, listener: str, *target: str) -> int:
    """Be a warm process, and return the exit code in each of its forks."""
    start, ranks = _stdlib_module("worker.warm.start"), []
    if kind == "launcher":
        return int(start.serve_launchers(int(listener), target[0]))

    def adopt(request: Any) -> None:
        ranks.append(Rank(request.descriptors))
        os.close(request.descriptors[0])
        attach(ranks[0])

    _prepare_process()
    if target[0] != "script":
        _load_our_package()
    with _reporting_errors(ranks):
        request = start.serve_ranks(int(listener), target, adopt)
    work(ranks[0], request.target)
    return 0


def attach(rank: Rank) -> None:
    """Make this process the rank's child: it answers for its stack, and writes to the rank's log."""
    rank.stack_line.serve()
    # The child gets its own process group, so that whatever it starts can be killed with it.
    os.setpgid(0, 0)
    rank.terminal = os.dup(2)
    log = os.open(rank.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, rank.log.parent.stat().st_mode & 0o666)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)


def work(rank: Rank, target: list[str]) -> None:
    with _reporting_errors([rank]):
        if target[0] == "script":
            _stdlib_module("worker.scripts.running").see_through(rank, target[1], target[3:])
        else:
            _run_our_module(rank, target[0])


@contextlib.contextmanager
def _reporting_errors(ranks: Sequence[Rank]) -> Iterator[None]:
    """Record an error as that of the rank, if this process has become one by then."""
    try:
        yield
    except Exception as error:
        if not ranks:
            raise
        explained = type(error).__module__ in ("launcher.problems", "_gptlaunch.problems")
        message = str(error) if explained else "".join(traceback.format_exception_only(error)).strip()
        ranks[0].end_with_error(message, error, explained=explained)


def _prepare_process() -> None:
    if "GPTLAUNCH_SIDE_PACKAGES" in os.environ:
        sys.path.insert(0, os.environ["GPTLAUNCH_SIDE_PACKAGES"])
    # Gloo opens a connection to every other rank, and the usual limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_OPEN_FILES)), hard))
    # RDMA pins memory, and Slurm passes the login node's low limit on.
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def _load_our_package(name: str = "launcher") -> None:
    """Load our package by path, without its neighbours, which may belong to another interpreter."""
    _load_module(name, Path(__file__).parents[1] / "__init__.py")


def _stdlib_module(name: str) -> ModuleType:
    """Import one of our modules that need only the standard library.

    It is loaded under `_gptlaunch`, since a script may have a `launcher` package of its own.
    """
    if "_gptlaunch" not in sys.modules:
        _load_our_package("_gptlaunch")
    return importlib.import_module(f"_gptlaunch.{name}")


def _run_our_module(rank: Rank, module: str) -> None:
    if "launcher" not in sys.modules:
        _load_our_package()
    # Importing a framework makes a million objects that live for ever. Scanning them again and again takes
    # seconds, and so does tearing them down.
    gc.disable()
    importlib.import_module(module).main()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    rank.has_finished[0] = 1
    rank.close_process_groups()
    os._exit(0)


def watch(rank: Rank, process: Child, copier: Any = None) -> int:
    """Pass signals and requests on to the child until it ends, and return the exit code.

    Only a script has a `copier`.
    """
    child, passed_on = process.pid, list[int]()
    children = _stdlib_module("worker.scripts.children") if copier else None

    def note_of_grandchild() -> dict[str, Any]:
        """Return the note of a process that the script has started to train in, or {} if there is none."""
        return children.read_note(rank.record.parent, child) if children else {}

    def pass_on(number: int, *_: Any) -> None:
        trainer = note_of_grandchild().get("pid", child)
        # SIGUSR1 only warns of the time limit, and would kill a process that has no handler.
        if number != signal.SIGUSR1 or _watching.catches(trainer, number):
            passed_on.append(number)
            _signal(os.kill, trainer, number)

    for number in _FORWARDED:
        signal.signal(number, pass_on)
    parent = os.getppid()
    # The supervisor holds the other end of stdin and never writes, so stdin is readable only once it is gone.
    lifeline = [0] if rank.is_supervised else []
    # The built-in trainer looks for a stop request itself. A script is sent the signal that the request names.
    request_names = ["stacks"]
    if copier:
        request_names = ["stop", "stacks"]
    watcher = _watching.ControlWatcher(rank.record.parent, request_names)
    if copier and not rank.is_supervised:
        # Without a supervisor, an earlier launch's stop request may still be there.
        watcher.pass_over("stop")
    if copier:
        copier.start()
    if copier and rank.number == "0":
        rank.leave_sign("heartbeat")
    is_asked_to_stop = heeds_warning = False
    code = None
    while True:
        if code is None:
            code = process.poll()
        if code is not None:
            # A scheduler's signal ends a script at once, while the process that it has started is still saving.
            is_still_saving = (passed_on or -code in _FORWARDED) and "pid" in note_of_grandchild()
            if not is_still_saving:
                break
        if copier and copier.verdict:
            _signal(os.killpg, child, signal.SIGKILL)
        if copier and not heeds_warning and _watching.catches(child, signal.SIGUSR1):
            heeds_warning = True
            rank.leave_sign("heeds-warning")
        requests = watcher.requests()
        if "stop" in requests and not is_asked_to_stop:
            is_asked_to_stop = True
            pass_on(int(requests["stop"] or signal.SIGTERM))
        if "stacks" in requests:
            rank.stack_line.report(child, requests["stacks"], rank.record.with_name(f"stack-{rank.number}.json"))
        is_abandoned = bool(select.select(lifeline, [], [], 0.05)[0])
        if is_abandoned or os.getppid() != parent:
            _signal(os.killpg, child, signal.SIGKILL)
            _signal(os.kill, child, signal.SIGKILL)
            if is_abandoned or not rank.is_supervised:
                rank.note_ending("interrupted", "The process that launched the ranks was killed.")
            if copier:
                copier.finish(has_failed=True)
            return 1
    _signal(os.killpg, child, signal.SIGKILL)
    told = note_of_grandchild()
    stopped_by = rank.stopped_by[0] or told.get("stopped_by", 0)
    if copier and code - 128 in passed_on:
        stopped_by = code - 128
    if copier:
        has_completed = not stopped_by and bool(code == 0 or rank.has_finished[0])
        copier.finish(has_failed=not (has_completed or stopped_by), has_completed=has_completed)
    error = told.get("error")
    if copier and not error:
        error = copier.verdict
    if error:
        code, stopped_by = 1, 0
        rank.write_record(code=1, error=error, explained=True)
        if not rank.is_supervised:
            print(f"Rank {rank.number} failed: {error}", file=sys.stderr)
            rank.note_ending("failed", error)
    ending = _conclude(rank, code, stopped_by, is_asked_to_stop)
    if copier and rank.number == "0" and not (ending or rank.is_supervised):
        rank.note_ending("completed", None)
    if ending and rank.record.exists() and rank.is_supervised:
        # The launcher would end the other ranks at once, and the supervisor may want their stacks first.
        select.select(lifeline, [], [], _LINGERING_S)
    return ending


def _conclude(rank: Rank, code: int, stopped_by: int, was_requested: bool) -> int:
    if stopped_by and not rank.record.exists():
        rank.write_record(code=0, stopped_by=stopped_by)
        if not rank.is_supervised:
            cause = "on request" if was_requested else f"by {signal.Signals(stopped_by).name}"
            rank.note_ending("interrupted", f"Stopped {cause}.")
        # Any other code would make the launcher end the ranks that are still saving.
        return 0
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
    if sys.argv[1] == "warm":
        sys.exit(keep_warm(*sys.argv[2:]))
    if sys.argv[1] == "launcher":
        sys.exit(_stdlib_module("worker.warm.launchers").stand_in_for(sys.argv[2], sys.argv[3:]))
    sys.exit(run(sys.argv[1:]))
