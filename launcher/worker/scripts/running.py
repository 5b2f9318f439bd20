"""Runs the script as Python would, with the variables that it is promised, and sees it to its end."""

import atexit
import contextlib
import functools
import gc
import os
import runpy
import sys
from pathlib import Path
from typing import Any, NoReturn

from ...store.code.packages import note_packages
from ..imports import Adaptation, ImportWatcher
from . import accelerate, children
from .frozen.start import freeze_project
from .hugging_face import follow as hugging_face
from .lightning import follow as lightning
from .link import Link, is_trial
from .loader_workers import shelter_workers
from .loop import Loop
from .quiet import keep_quiet
from .stopping import Stopped, signals

_OWN_LAUNCHER = (
    "The script starts a launcher of its own, whose ranks gptlaunch cannot follow. Give --script the file or module "
    "that trains, and --accelerate-config if it has one."
)


def see_through(rank: Any, script: str, arguments: list[str]) -> None:
    """Run the script to its end, and close its process groups.

    Groups that are left open can abort Python while it exits, long after the script has done its work.
    """
    own_process = os.getpid()

    def note_finish() -> None:
        if os.getpid() == own_process:
            rank.has_finished[0] = 1

    def close_groups() -> None:
        if os.getpid() == own_process and rank.has_finished[0]:
            # Close the files that the script left open, in case we get no further.
            gc.collect()
            rank.close_process_groups()

    link = Link(rank.folder, rank.fail)
    rehearsal = _rehearse_if_asked(link, is_rank=True)
    if is_trial():
        keep_quiet()
    with link.failing_on_errors():
        link.export_variables(link.recover(is_supervised=rank.is_supervised))
    if link.job.get("accelerate_keys", {}).get("distributed_type") == "DEEPSPEED":
        _import_from_working_folder()
    with link.failing_on_errors():
        is_frozen = freeze_project(link)
    if link.is_first_rank and link.keeps_records:
        with contextlib.suppress(OSError):
            note_packages(rank.folder)
    follows_children = link.job.get("integrations", True) or is_trial()
    if follows_children:
        children.follow_children(rank.record.parent)
    if follows_children or is_frozen:
        os.environ["PYTHONPATH"] = children.with_our_site(os.environ.get("PYTHONPATH", ""))
    _follow(link)
    # Exit handlers run in reverse, once the script's threads have ended. The script's own may still need the groups.
    atexit.register(close_groups)
    if link.job.get("script_args") == "hf" and link.job.get("setup"):
        arguments = hugging_face.for_installed_version(arguments)
    has_completed = False
    try:
        _run(script, arguments)
        has_completed = True
    except Stopped as stopped:
        rank.stopped_by[0] = stopped.signal_number
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
        has_completed = True
    finally:
        if rehearsal:
            rehearsal.end(sys.exception())
        if os.getpid() == own_process:
            for action in link.at_exit:
                action(has_completed)
    atexit.register(note_finish)


def follow_in_child() -> None:
    """Follow what trains in a Python process that the script has started."""
    if is_trial():
        keep_quiet()
    if not children.become_child():
        # A process without a rank is some helper, such as one that evaluates.
        if "RANK" in os.environ:
            ImportWatcher({"torch.optim.optimizer": _object_at_first_step}, lambda: None).install()
        return

    def end() -> None:
        if os.getpid() == own_process:
            for action in link.at_exit:
                action(not hasattr(sys, "last_value"))
            if signals.stopped_by:
                children.end_rank(stopped_by=signals.stopped_by)

    own_process = os.getpid()
    link = _link_of_child()
    rehearsal = _rehearse_if_asked(link, is_rank=False)
    _follow(link)
    atexit.register(end)
    if rehearsal:
        atexit.register(lambda: rehearsal.end(getattr(sys, "last_value", None)))


def _rehearse_if_asked(link: Link, *, is_rank: bool) -> Any:
    if "GPTLAUNCH_REHEARSAL" not in os.environ:
        return None
    from ..rehearsal.start import Rehearsal

    rehearsal = Rehearsal(is_rank=is_rank)
    rehearsal.install()
    link.fail = rehearsal.refuse
    return rehearsal


def _link_of_child() -> Link:
    def fail(text: str) -> NoReturn:
        children.end_rank(error=text)
        os._exit(1)

    return Link(Path(os.environ["GPTLAUNCH_JOB"]).parent, fail)


def _object_at_first_step(module: Any) -> None:
    # The hook stays, since torch cannot remove one while it calls them.
    object_once = functools.cache(_object_to_launcher)
    module.register_optimizer_step_pre_hook(lambda *_: object_once())


def _object_to_launcher() -> None:
    link = _link_of_child()
    if link.job["world_size"] > 1:
        link.fail(f"{_OWN_LAUNCHER} As it is, each rank would run the whole training.")
    if link.is_first_rank:
        link.warn(_OWN_LAUNCHER)


def _import_from_working_folder() -> None:
    """Put the working folder on the import path, as `accelerate launch` does."""
    sys.path.insert(0, os.getcwd())
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))


def _follow(link: Link) -> None:
    adaptations: dict[str, Adaptation] = {
        "multiprocessing.process": shelter_workers,
        "torch.distributed": _keep_to_loopback,
        **Loop(link).install(),
    }
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        adaptations["deepspeed"] = _adapt_deepspeed_to_cpu
    if link.job.get("integrations", True):
        for library in (hugging_face, lightning, accelerate):
            adaptations |= library.adaptations(link)
    ImportWatcher(adaptations, link.beat).install()


def _adapt_deepspeed_to_cpu(_: Any) -> None:
    runpy.run_path(str(Path(__file__).parents[1] / "engines" / "deepspeed_cpu.py"))["adapt_to_cpu"]()


def _keep_to_loopback(distributed: Any) -> None:
    runpy.run_path(str(Path(__file__).parents[1] / "torchrun.py"))["keep_to_loopback"](distributed)


def _run(script: str, arguments: list[str]) -> None:
    """Run the script as `python FILE` or `python -m MODULE` would."""
    sys.argv = [script, *(os.environ["LOCAL_RANK"] if word == "{local_rank}" else word for word in arguments)]
    if script.startswith("/"):
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
        runpy.run_path(script, run_name="__main__")
    else:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(script, run_name="__main__", alter_sys=True)
