"""Tells whether the forks of this process would differ from processes that have made its imports themselves."""

import contextlib
import ctypes
import gc
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

# A launcher gives each rank, or each attempt, its own value of these.
PER_RANK = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|CROSS_)?RANK|(LOCAL_|GROUP_|ROLE_)?WORLD_SIZE|(LOCAL|CROSS)_SIZE|MASTER_(ADDR|PORT)"
    r"|ROLE_NAME|TORCHELASTIC_\w+|(TORCH_)?NCCL_ASYNC_ERROR_HANDLING"
)
# No native library reads these as it is loaded. They are ours, the shell's, and those of the launchers' own imports.
_ONLY_FOR_PYTHON = re.compile(r"GPTLAUNCH_\w+|_|SHLVL|OLDPWD|PYTORCH_NVML_BASED_CUDA_CHECK|\w+_CACHE_DIR")
_SHAREABLE_FILES = re.compile(r"/dev/(null|u?random|nvidia.*)")
# jemalloc, which Arrow brings, takes care of its thread at a fork.
_SHAREABLE_THREADS = ("jemalloc_bg_thd",)


def first_change(
    before: Mapping[str, str], asked: Mapping[str, str], read: Collection[str], written: Mapping[str, str | None]
) -> str | None:
    """Return a variable by which imports under the `asked` ones might have gone otherwise than under those `before`."""
    for name in sorted(before.keys() | asked.keys()):
        differs = asked.get(name) not in (before.get(name), written.get(name, before.get(name)))
        if differs and (name in read or not (PER_RANK.fullmatch(name) or _ONLY_FOR_PYTHON.fullmatch(name))):
            return name
    return None


def open_files() -> dict[int, str]:
    files = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            files[int(number)] = os.readlink(f"/proc/self/fd/{number}")
    return files


def find_hazard(own_files: Collection[int]) -> str | None:
    """Return what the imports have done that a fork cannot take along."""
    if _has_started_cuda():
        return "has started CUDA"
    if _other_files(own_files) and gc.collect() >= 0 and (files := _other_files(own_files)):
        return f"keeps {files[0]} open"
    with contextlib.suppress(ChildProcessError):
        if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            return "has started a process"
    # OpenBLAS ends its threads before a fork, and starts them again when it needs them.
    if _has_other_threads():
        os.waitpid(os.fork() or os._exit(0), 0)
    return "has started a thread" if _has_other_threads() else None


def _other_files(own_files: Collection[int]) -> list[str]:
    others = [file for number, file in open_files().items() if number not in own_files]
    return [file for file in others if not _SHAREABLE_FILES.fullmatch(file)]


def _has_other_threads() -> bool:
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if int(task.name) != os.getpid() and (task / "comm").read_text().strip() not in _SHAREABLE_THREADS:
                return True
    return False


def _has_started_cuda() -> bool:
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    # This succeeds only after cuInit, which is all that it takes to make CUDA unusable in a fork.
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def draw_anew(unseeded: Iterable[Any]) -> None:
    """Give a fork generators of its own, as a new process has. The imports have made the `unseeded` ones."""
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()
    if seed := getattr(sys.modules.get("numpy.random"), "seed", None):
        seed()
    for generator in unseeded:
        if bits := getattr(generator, "bit_generator", None):
            bits.state = type(bits)().state
        else:
            generator.seed()
