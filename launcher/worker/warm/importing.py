"""Makes a warm process's imports, as far as its forks can share them, and then turns each fork into a client's own.

An import that is about to read its rank, or to start CUDA, is halted on the spot. The forks finish it from there. Any
other hazard shows only afterwards, so a copy of the process is kept from before each statement.
"""

import contextlib
import functools
import gc
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

from ..imports import ImportWatcher
from ..parentage import die_with_parent, take_name
from . import client, hazards
from .plan import Plan, is_installed
from .serving import NAME, Counter, Request

_BEAT_S = 1
_OURS = f"{Path(__file__).parents[2]}/"


class WarmProcess:
    def __init__(self, kind: str, listener: int) -> None:
        self._circumstances = client.circumstances()
        self._cold_name = Path("/proc/self/comm").read_bytes().strip()
        take_name(NAME)
        # A scheduler signals every process of a job.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1))
        os.set_inheritable(listener, False)
        self._lifeline = os.dup(0)
        self._counter = Counter(socket.socket(fileno=listener), self._lifeline)
        os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
        os.close(nothing)
        self._catch_output(b"")
        self._is_shared = kind == client.RANKS
        for name in list(filter(hazards.PER_RANK.fullmatch, os.environ)) if self._is_shared else ():
            del os.environ[name]
        self._before, self._read = dict(os.environ), set[str]()
        self._own_files: set[int] = set()
        self._watching = contextlib.ExitStack()
        self._is_at_own_work = False
        self._done: list[str] = []
        self._statement = ""
        self._is_optional = False
        self._unseeded: dict[int, Any] = {}
        # The copy from before this statement waits at this pipe's other end.
        self._to_copy: int | None = None
        self._beat_at = 0.0
        self._adopt: Callable[[Request], None] = lambda _: None
        self._request: Request | None = None

    def serve(self, plan: Plan, adopt: Callable[[Request], None]) -> Request:
        """Return only in a fork. `adopt` gives that its client's output, even before an import is finished there."""
        self._adopt = adopt
        was_collecting = gc.isenabled()
        # Imports make a million objects that live for ever, and scanning them again and again takes seconds.
        gc.disable()
        self._watch()
        for statement in (*plan.statements, *plan.optional):
            self._statement, self._is_optional = statement, statement not in plan.statements
            with self._own_work():
                self._keep_copy()
            if not self._request:
                self._import()
            if self._request:
                break
        if not self._request:
            self._serve(plan.obstacle)
        gc.freeze()
        if was_collecting:
            gc.enable()
        hazards.draw_anew(self._unseeded.values())
        assert self._request
        return self._request

    def _import(self) -> None:
        try:
            exec(self._statement, {})
        except BaseException as error:
            if self._request:
                raise
            self._go_back(f"fails with {type(error).__name__}")
        if not self._request:
            with self._own_work():
                self._require_no_hazard()
            self._done.append(self._statement)

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        self._is_at_own_work = True
        try:
            yield
        finally:
            self._is_at_own_work = False

    def _keep_copy(self) -> None:
        """Go on in a child. This process stays behind, and serves if the child meets a hazard."""
        self._release_copy()
        reading, writing = os.pipe()
        printed = os.fstat(2).st_size
        if os.fork() == 0:
            os.close(reading)
            self._to_copy, self._own_files = writing, set(hazards.open_files())
            return
        os.close(writing)
        with open(reading) as pipe:
            hazard = pipe.readline() or "has crashed"
        if hazard == "\n":
            os._exit(0)
        os.ftruncate(2, printed)
        os.lseek(2, printed, os.SEEK_SET)
        self._serve(f"`{self._statement}` {hazard}")

    def _release_copy(self) -> None:
        if self._to_copy is not None:
            with contextlib.suppress(OSError), open(self._to_copy, "w") as pipe:
                pipe.write("\n")
            self._to_copy = None

    def _go_back(self, hazard: str) -> NoReturn:
        assert self._to_copy is not None
        os.write(self._to_copy, hazard.encode(errors="replace"))
        os._exit(0)

    def _require_no_hazard(self) -> None:
        if hazard := hazards.find_hazard(self._own_files):
            self._go_back(hazard)

    def _watch(self) -> None:
        look_up, get_code = type(os.environ).__getitem__, SourceFileLoader.get_code
        names_of, listed = type(os.environ).__iter__, list[Any]()

        def watched_look_up(environment: Any, name: Any) -> Any:
            if not (self._is_at_own_work or self._request):
                if self._is_shared and hazards.PER_RANK.fullmatch(os.fsdecode(name)):
                    self._go_on_for_each_rank(os.fsdecode(name))
                # A copy of all the variables, as for a subprocess, or a search among them, depends on none.
                if not (listed and listed.pop() == name):
                    listed.clear()
                    self._read.add(os.fsdecode(name))
            return look_up(environment, name)

        def watched_names(environment: Any) -> Iterator[Any]:
            listed[:] = reversed([*names_of(environment)])
            return iter(names_of(environment))

        def watched_get_code(loader: SourceFileLoader, name: str) -> Any:
            if not self._request:
                self._beat()
                if not (is_installed(loader.path) or self._is_ours(loader.path)):
                    self._go_back(f"loads {loader.path}, which is your own")
            return get_code(loader, name)

        self._patch(type(os.environ), "__getitem__", watched_look_up)
        self._patch(type(os.environ), "__iter__", watched_names)
        self._patch(SourceFileLoader, "get_code", watched_get_code)
        self._watch_generators()
        watcher = ImportWatcher({"torch.cuda": self._watch_cuda, "numpy.random": self._watch_numpy}, lambda: None)
        watcher.install()
        self._watching.callback(sys.meta_path.remove, watcher)

    @staticmethod
    def _is_ours(path: str) -> bool:
        return path.startswith((_OURS, os.environ.get("GPTLAUNCH_SIDE_PACKAGES", _OURS)))

    def _patch(self, owner: Any, name: str, value: Any) -> None:
        self._watching.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _watch_generators(self) -> None:
        seed = random.Random.seed

        def watched_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._unseeded.pop(id(generator), None)
            if a is None:
                self._unseeded[id(generator)] = generator
            seed(generator, a, version)

        self._patch(random.Random, "seed", watched_seed)

    def _watch_numpy(self, module: Any) -> None:
        make = module.default_rng

        @functools.wraps(make)
        def watched_make(seed: Any = None) -> Any:
            generator = make(seed)
            if seed is None and not self._request:
                self._unseeded[id(generator)] = generator
            return generator

        self._patch(module, "default_rng", watched_make)

    def _halt(self, cause: str) -> None:
        """Get ready to serve in the middle of an import. No rank is made to finish one that it may not need."""
        if self._is_optional:
            self._go_back(cause)
        self._require_no_hazard()

    def _watch_cuda(self, cuda: Any) -> None:
        start_cuda = cuda._lazy_init

        def watched_start() -> None:
            if not self._request:
                with self._own_work():
                    self._halt("starts CUDA")
                    self._serve(f"`{self._statement}` starts CUDA")
            start_cuda()

        self._patch(cuda, "_lazy_init", watched_start)
        # NVML gives the same answer to `is_available`, and does not start CUDA.
        if hasattr(cuda, "_nvml_based_avail"):
            self._patch(cuda, "_nvml_based_avail", lambda: True)

    def _beat(self) -> None:
        """Show the supervisor that slow imports are no hang."""
        if time.monotonic() - self._beat_at > _BEAT_S:
            self._beat_at = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(Path(self._before["GPTLAUNCH_JOB"]).with_name(".control") / "heartbeat")

    def _go_on_for_each_rank(self, variable: str) -> None:
        """Return in a warm process for one rank, with that rank's variables."""
        with self._own_work():
            self._halt(f"reads {variable}")
            self._release_copy()
            request = self._counter.serve(self._objection, None)
            self._is_shared = False
            self._take_variables(request)
            self._catch_output(self._output())
            self._counter = Counter(client.listen_as(client.own_name()), self._lifeline, request)
            self._done.append(f"(from its reading of {variable} on, once for each rank:)")
            self._keep_copy()

    def _serve(self, obstacle: str) -> None:
        """Return in a fork that has become its client's own."""
        self._release_copy()
        self._is_at_own_work = True
        note = f"Warm start, with {'; '.join(self._done) or 'a part of the first import'}."
        if obstacle:
            note += f" The rest is imported cold, since {obstacle}."
        cold = {} if self._done or "starts CUDA" in obstacle else {"cold": obstacle or "no known library comes first"}
        self._request = request = self._counter.serve(lambda asked: self._objection(asked) or cold, note)
        die_with_parent()
        take_name(self._cold_name)
        request.connection.close()
        os.close(self._lifeline)
        self._watching.close()
        self._take_variables(request)
        printed = self._output()
        self._adopt(request)
        os.write(2, printed)
        signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked)

    def _written(self) -> dict[str, str | None]:
        now, before = dict(os.environ), self._before
        return {name: now.get(name) for name in now.keys() | before.keys() if now.get(name) != before.get(name)}

    def _objection(self, request: Request) -> dict[str, str]:
        for name, value in self._circumstances.items():
            if request.circumstances[name] != value:
                return {"change": f"the {name}"}
        variable = hazards.first_change(self._before, request.environment, self._read, self._written())
        return {"change": variable} if variable else {}

    def _take_variables(self, request: Request) -> None:
        """Take the client's variables, with what the imports have made of them."""
        wanted = {**dict.fromkeys(self._before), **request.environment} | self._written()
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update({name: value for name, value in wanted.items() if value is not None})
        self._before = request.environment

    @staticmethod
    def _catch_output(so_far: bytes) -> None:
        """Keep what the imports print, since it belongs into each fork's log."""
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(so_far)
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)

    @staticmethod
    def _output() -> bytes:
        return os.pread(2, os.fstat(2).st_size, 0)
