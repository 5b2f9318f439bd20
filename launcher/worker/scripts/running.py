"""Runs the script as Python would, with the variables that it is promised, and sees it to its end."""

import atexit
import gc
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from . import hugging_face, lightning
from .imports import Adaptation, ImportWatcher
from .link import Link
from .loader_workers import shelter_workers
from .stopping import Stopped


def see_through(rank: Any, script: str, arguments: list[str]) -> None:
    """Process groups that are left open can abort Python while it exits, long after the script has done its work."""
    own_process = os.getpid()

    def note_finish() -> None:
        if os.getpid() == own_process:
            rank.has_finished[0] = 1

    def close_groups() -> None:
        if os.getpid() == own_process and rank.has_finished[0]:
            # Closes the files that the script left open, in case we get no further.
            gc.collect()
            rank.close_process_groups()

    link = Link(rank.folder, is_first_rank=rank.number == "0")
    link.export_variables()
    if link.job.get("accelerate_keys", {}).get("distributed_type") == "DEEPSPEED":
        _import_from_working_folder()
    ImportWatcher(_adaptations(link), link.beat).install()
    # Exit handlers run in reverse, once the script's threads have ended. Its own may still need the groups.
    atexit.register(close_groups)
    if link.job.get("script_args") == "hf" and link.job.get("setup"):
        arguments = hugging_face.for_installed_version(arguments)
    try:
        _run(script, arguments)
    except Stopped as stopped:
        rank.stopped_by[0] = stopped.signal_number
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    atexit.register(note_finish)


def _import_from_working_folder() -> None:
    """As under `accelerate launch`."""
    sys.path.insert(0, os.getcwd())
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))


def _adaptations(link: Link) -> dict[str, Adaptation]:
    adaptations: dict[str, Adaptation] = {
        "multiprocessing.process": shelter_workers,
        "torch.distributed": _keep_to_loopback,
    }
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        adaptations["deepspeed"] = _adapt_deepspeed_to_cpu
    if link.job.get("integrations", True):
        adaptations |= hugging_face.adaptations(link)
        adaptations |= lightning.adaptations(link)
    return adaptations


def _adapt_deepspeed_to_cpu(_: Any) -> None:
    runpy.run_path(str(Path(__file__).parents[1] / "engines" / "deepspeed_cpu.py"))["adapt_to_cpu"]()


def _keep_to_loopback(distributed: Any) -> None:
    runpy.run_path(str(Path(__file__).parents[1] / "torchrun.py"))["keep_to_loopback"](distributed)


def _run(script: str, arguments: list[str]) -> None:
    """As `python FILE` or `python -m MODULE` would."""
    sys.argv = [script, *(os.environ["LOCAL_RANK"] if word == "{local_rank}" else word for word in arguments)]
    if script.startswith("/"):
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
        runpy.run_path(script, run_name="__main__")
    else:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(script, run_name="__main__", alter_sys=True)
