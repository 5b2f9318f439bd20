"""Watches a script from inside: each change of its files, and each step of an optimizer.

That is how a checkpoint which a loop has reported is sealed before the loop can touch it or an older one.
"""

import contextlib
import functools
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...problems import Refusal
from ...store.ownership import noted_owner, run_at
from ...store.scripts.checkpoints import ScriptCheckpoints
from ...store.scripts.loop_watch import LoopWatch
from ...store.scripts.seals import Seal
from ..imports import Adaptation
from .children import announce_training
from .link import Link
from .tensors import is_finite

# For each event: the index of each path among its arguments, and of the folder that the path may be relative to.
_REMOVALS = {
    "os.remove": ((0, 1),),
    "os.rmdir": ((0, 1),),
    "shutil.rmtree": ((0, 1),),
    "os.rename": ((0, 2), (1, 3)),
}
# These may start an `rm`.
_COMMANDS = ("subprocess.Popen", "os.system")
_EVENTS = frozenset((*_REMOVALS, *_COMMANDS, "open", "os.chdir"))
_APART = (
    "Each of the {ranks} ranks trains a model of its own, since the script has not called init_process_group. "
    "Wrap the model for DDP, launch one rank, or give --no-integrations if that is what you want."
)


class Loop:
    def __init__(self, link: Link) -> None:
        self._link, self._pid = link, os.getpid()
        self._watch = LoopWatch(link.checkpoints, link.job, link.warn) if link.keeps_records else None
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._workdir = link.job.get("workdir")
        self._untidied: Seal | None = None
        self._lock = threading.RLock()

    def install(self) -> dict[str, Adaptation]:
        sys.addaudithook(self._audit)
        self._link.at_exit.append(self._end)
        return {"torch.optim.optimizer": self._follow_optimizers, "torch.serialization": self._follow_saves}

    def _follow_optimizers(self, module: Any) -> None:
        if hasattr(module, "register_optimizer_step_pre_hook"):
            module.register_optimizer_step_pre_hook(self._before_step)

    def _follow_saves(self, module: Any) -> None:
        """Watch `torch.save`, which opens its file in native code and so raises no audit event."""
        open_file = module._open_zipfile_writer

        @functools.wraps(open_file)
        def open_watched(target: Any) -> Any:
            if isinstance(target, str | os.PathLike):
                self._as_ours(self._before_overwriting, target)
            return open_file(target)

        module._open_zipfile_writer = open_watched

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if self._link.is_following or sys.modules["torch"].compiler.is_compiling():
            return
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._require_company()
        if self._link.script_reports:
            self._as_ours(self._catch_up, True)

    def _require_company(self) -> None:
        ranks, distributed = self._link.job["world_size"], sys.modules["torch"].distributed
        has_other_means = not {"horovod", "mpi4py"}.isdisjoint(sys.modules)
        if ranks == 1 or has_other_means or not self._link.job.get("integrations", True):
            return
        if os.getpid() == self._pid and not distributed.is_initialized():
            self._link.fail(_APART.format(ranks=ranks))

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event in _EVENTS and (event != "open" or details[2] & (os.O_WRONLY | os.O_RDWR)):
            self._as_ours(self._before, event, details)

    def _as_ours(self, action: Callable[..., None], *given: Any) -> None:
        if os.getpid() == self._pid and not self._link.is_at_own_work:
            with self._lock, self._link.own_work(), contextlib.suppress(OSError, ValueError, Refusal):
                action(*given)

    def _before(self, event: str, details: tuple[Any, ...]) -> None:
        if event in _COMMANDS:
            self._catch_up()
        elif event in _REMOVALS:
            self._catch_up()
            for path, folder in _REMOVALS[event]:
                # A path relative to a folder comes from within `rmtree`, whose whole tree has been checked.
                if details[folder : folder + 1] in ((), (None,), (-1,)):
                    self._spare_others(_as_path(details[path]))
        elif isinstance(details[0], int):
            return
        elif event == "os.chdir":
            if self._link.script_reports and os.path.isdir(details[0]):
                self._note_workdir(str(_as_path(details[0])))
        elif os.fsdecode(details[0]) == self._link.reports:
            self._before_report()
        elif details[2] & os.O_TRUNC:
            self._before_overwriting(details[0])

    def _before_report(self) -> None:
        if not self._link.script_reports:
            self._link.script_reports = True
            announce_training()
        self._note_workdir(os.getcwd())
        self._catch_up(True)

    def _note_workdir(self, folder: str) -> None:
        """Report a new working folder, since a checkpoint's path may be relative to it."""
        if folder != self._workdir:
            self._workdir = folder
            self._link.report({"$workdir": folder})

    def _before_overwriting(self, target: Any) -> None:
        path = _as_path(target)
        if not stat.S_ISREG(path.lstat().st_mode):
            return
        self._catch_up()
        self._spare_others(path)
        # A spare is a hard link to this file. Unlink it, so that the write leaves the spare's content alone.
        if path.stat().st_nlink > 1 and any(path.is_relative_to(one.path) for one in self._link.checkpoints.seals()):
            path.unlink()

    def _spare_others(self, path: Path) -> None:
        """End the run before it removes or overwrites another run's checkpoint."""
        if not os.path.lexists(path):
            return
        for folder in (path, *path.parents[:3]):
            owner = run_at(folder) or noted_owner(folder)
            if not owner or not owner.is_in_place() or os.path.samefile(owner.out, self._link.folder):
                continue
            for seal in ScriptCheckpoints(Path(owner.out), owner.run_id).seals():
                if seal.path.exists() and (path.is_relative_to(seal.path) or seal.path.is_relative_to(path)):
                    self._link.fail(
                        f"The script is about to remove or overwrite {seal.path}, a checkpoint of the run "
                        f"{owner.out}. Give this run a folder of its own, such as $GPTLAUNCH_CHECKPOINTS."
                    )

    def _catch_up(self, may_tidy: bool = False) -> None:
        """Seal the reported checkpoints. Older ones are removed only once the script's own rotation is done."""
        if not (self._watch and self._link.script_reports):
            return
        sealed = self._watch.read_on(self._is_finite)
        if self._watch.verdict:
            self._link.finish_tidying()
            self._link.fail(self._watch.verdict)
        if sealed:
            self._untidied = sealed[-1]
        if may_tidy and self._untidied:
            self._link.tidy_after(self._untidied)
            self._untidied = None
        elif not may_tidy:
            self._link.finish_tidying()

    def _is_finite(self) -> bool:
        # A failure of ours must not end the script.
        with contextlib.suppress(Exception):
            return is_finite(self._optimizers)
        return True

    def _end(self, _: bool) -> None:
        self._as_ours(self._catch_up, True)
        self._link.finish_tidying()


def _as_path(path: Any) -> Path:
    return Path(os.path.abspath(os.fsdecode(path)))
