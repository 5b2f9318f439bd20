"""Runs in every Python process that a script starts, of whatever version, since its folder is on PYTHONPATH."""

import os
import sys


def _run_the_real_one() -> None:
    ours = sys.modules.pop("sitecustomize")
    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != here]
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = ours


def _call(module: str, function: str) -> None:
    import importlib.util

    if "_gptlaunch" not in sys.modules:
        package = os.path.abspath(os.path.join(__file__, "..", "..", "..", "..", "__init__.py"))
        spec = importlib.util.spec_from_file_location("_gptlaunch", package)
        assert spec and spec.loader
        sys.modules["_gptlaunch"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["_gptlaunch"])
    getattr(importlib.import_module("_gptlaunch.worker.scripts." + module), function)()


_run_the_real_one()
# The workers of multiprocessing and of torch's compiler train nothing.
_is_helper = any("multiprocessing" in word or "compile_worker" in word for word in getattr(sys, "orig_argv", ())[:4])
if sys.hexversion >= 0x030B0000 and "GPTLAUNCH_CODE" in os.environ:
    _call("frozen.start", "freeze_in_child")
if sys.hexversion >= 0x030B0000 and "GPTLAUNCH_RANK" in os.environ and not _is_helper:
    _call("running", "follow_in_child")
