"""Installs ColossalAI into a side folder, because pip cannot resolve it beside a current torch."""

import fcntl
import importlib.util
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from launcher.problems import Failure, Refusal
from launcher.store.locks import lock_if_possible

COLOSSALAI = "colossalai==0.5.0"
# These packages depend on torch, and must use the environment's own.
_WITHOUT_DEPENDENCIES = (COLOSSALAI, "galore_torch==1.0", "peft==0.13.2", "accelerate==1.16.0", "bitsandbytes==0.50.2")
_WITH_DEPENDENCIES = ("transformers==4.51.3", "einops")
_STAMP = "installed-by-gptlaunch.txt"
_STAMP_TEXT = "\n".join((*_WITHOUT_DEPENDENCIES, *_WITH_DEPENDENCIES, sys.implementation.cache_tag or "", ""))


def side_folder() -> Path:
    """Return the side folder. By default it is inside the environment, so a node that sees one sees the other."""
    return Path(os.environ.get("GPTLAUNCH_COLOSSALAI_DIR") or Path(sys.prefix, "share/gptlaunch/colossalai")).absolute()


def is_installed() -> bool:
    stamp = side_folder() / _STAMP
    return stamp.is_file() and stamp.read_text() == _STAMP_TEXT


def install(on_line: Callable[[str], None]) -> None:
    """Build the side folder under another name and rename it, so that an interruption leaves nothing half done."""
    import glob

    folder = side_folder()
    draft = folder.with_name(f".{folder.name}.draft-{os.urandom(4).hex()}")
    if folder.is_dir() and any(folder.iterdir()) and not (folder / _STAMP).exists():
        raise Refusal(f"{folder} holds other files. Point GPTLAUNCH_COLOSSALAI_DIR at a new folder.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_name(f".{folder.name}.lock").open("w")
    except OSError as error:
        raise Refusal(f"Cannot write to {folder.parent}: {error.strerror}. Set GPTLAUNCH_COLOSSALAI_DIR.") from None
    with lock:
        # A second setup waits here, and then finds the work done.
        if lock_if_possible(lock, fcntl.LOCK_EX):
            for abandoned in folder.parent.glob(glob.escape(f".{folder.name}.draft") + "*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        if is_installed():
            return
        try:
            _fill(draft, on_line, lock.fileno())
            # Where locks do not work, another setup may have finished in the meantime.
            if is_installed():
                return
            if folder.exists():
                shutil.rmtree(folder.rename(draft / ".replaced"))
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _fill(draft: Path, on_line: Callable[[str], None], lock: int) -> None:
    _pip_install(["--target", str(draft), *_WITH_DEPENDENCIES], on_line, lock)
    _pip_install(["--target", str(draft), "--no-deps", *_WITHOUT_DEPENDENCIES], on_line, lock)
    # The workers must keep the numpy that their torch was installed with.
    for path in draft.glob("numpy*"):
        shutil.rmtree(path)
    (draft / _STAMP).write_text(_STAMP_TEXT)


def _pip_install(arguments: list[str], on_line: Callable[[str], None], lock: int) -> None:
    import subprocess

    command = [sys.executable, "-P", "-m", "pip", "install", "--no-input", "--no-warn-conflicts", "--no-user"]
    if importlib.util.find_spec("pip") is None:
        if shutil.which("uv") is None:
            raise Refusal(f"This environment has no pip. Run `{sys.executable} -m ensurepip` first.")
        command = ["uv", "pip", "install", "--python", sys.executable]
    lines = []
    # pip inherits the lock, so that if we are killed, the next setup waits for it.
    with subprocess.Popen(
        [*command, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, pass_fds=[lock]
    ) as pip:
        try:
            for line in pip.stdout or ():
                lines.append(line.rstrip())
                on_line(lines[-1])
            pip.wait()
        finally:
            pip.kill()
    if pip.returncode:
        raise Failure("\n".join(["pip failed, and nothing was changed. Its last words:", *lines[-8:]]))
