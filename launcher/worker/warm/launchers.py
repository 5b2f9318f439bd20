"""Runs `torchrun` or `deepspeed` in a fork of a warm process, so that a restart does not wait for their imports."""

import contextlib
import importlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from . import client

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
# `deepspeed` runs this module as a second launcher.
_DEEPSPEEDS_SECOND = "deepspeed.launcher.launch"


def statements_for(module: str) -> list[str]:
    return [f"import {name}" for name in (module, *([_DEEPSPEEDS_SECOND] if module.startswith("deepspeed") else []))]


def stand_in_for(module: str, arguments: Sequence[str]) -> int:
    """Have the ranks' imports begun, run the launcher in a fork, and end as that does."""
    try:
        client.require_usual_start()
        if module != _DEEPSPEEDS_SECOND:
            _begin_ranks_imports(module, arguments)
        launcher = client.fork(client.LAUNCHER, [module, *arguments], [0, 1, 2])
    except client.Cold:
        return run(module, arguments)

    def pass_on(number: int, _: Any) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(launcher.pid, number)

    for number in _FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    code = launcher.poll(None) or 0
    if code < 0:
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return abs(code)


def _begin_ranks_imports(module: str, arguments: Sequence[str]) -> None:
    boots = [place for place, word in enumerate(arguments) if word.endswith("/worker/boot.py")]
    target, environment = list(arguments[boots[0] + 1 :]) if boots else [], dict(os.environ)
    if not module.startswith("deepspeed"):
        target = [word.replace("$$", "$") for word in target]
    elif "--num_gpus" in arguments:
        cards = ",".join(map(str, range(int(arguments[arguments.index("--num_gpus") + 1]))))
        environment["CUDA_VISIBLE_DEVICES"] = environment.get("GPTLAUNCH_VISIBLE_DEVICES", cards)
    if client.can_be_warm(target):
        client.start(client.RANKS, target, environment)


def run(module: str, arguments: Sequence[str]) -> int:
    launcher = importlib.import_module(module)
    if module.startswith("torch"):
        from ..torchrun import keep_to_loopback

        keep_to_loopback(sys.modules["torch.distributed"])
    elif module != _DEEPSPEEDS_SECOND:
        _keep_second_launcher_warm()
    sys.argv = [str(launcher.__file__), *arguments]
    launcher.main()
    return 0


def _keep_second_launcher_warm() -> None:
    start = subprocess.Popen.__init__

    def start_warm(process: Any, command: Any, *given: Any, **named: Any) -> None:
        if isinstance(command, list) and command[1:4] == ["-u", "-m", _DEEPSPEEDS_SECOND]:
            command = [*client.BOOT, "launcher", *command[3:]]
        start(process, command, *given, **named)

    setattr(subprocess.Popen, "__init__", start_warm)  # noqa: B010
