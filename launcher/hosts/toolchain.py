"""Finds what a host has to run and compile GPU code with. It only reads files: nothing is imported or started."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from launcher.hosts.machine import Interpreter


class Toolchain(NamedTuple):
    # torch's own version, with the wheel's tag, and the CUDA that it was built for. Each is empty if absent or unknown.
    torch: str = ""
    torch_cuda: str = ""
    # Where torch would look for nvcc, if it is there, and its CUDA's major version, or 0 if that is not known.
    cuda_home: str = ""
    cuda_home_major: int = 0
    has_python_headers: bool = True
    has_ninja: bool = True
    # The extensions that came prebuilt with DeepSpeed.
    built_ops: tuple[str, ...] = ()
    # True if DS_SKIP_CUDA_CHECK lets DeepSpeed build with any version of CUDA.
    takes_any_cuda: bool = False


def look_at_toolchain(interpreter: Interpreter, environment: Mapping[str, str]) -> Toolchain:
    torch = _package_file(interpreter, "torch/version.py")
    deepspeed = _package_file(interpreter, "deepspeed/git_version_info_installed.py")
    cuda_home = _cuda_home(environment)
    cuda_number = _first_match(r"#define CUDA_VERSION (\d+)", _read(Path(cuda_home, "include/cuda.h")))
    is_built_for_gpus = _first_match(r"accelerator_name='(\w+)'", deepspeed) == "cuda"
    return Toolchain(
        torch=_first_match(r"__version__ = '([^']+)'", torch),
        torch_cuda=_first_match(r"(?m)^cuda\b.* = '([\d.]+)'", torch),
        cuda_home=cuda_home,
        cuda_home_major=int(cuda_number or 0) // 1000,
        has_python_headers=Path(interpreter.headers, "Python.h").exists(),
        has_ninja=shutil.which("ninja", path=environment.get("PATH")) is not None,
        built_ops=tuple(re.findall(r"'(\w+)': True", deepspeed)) if is_built_for_gpus else (),
        takes_any_cuda=environment.get("DS_SKIP_CUDA_CHECK") == "1",
    )


def _cuda_home(environment: Mapping[str, str]) -> str:
    """Return the CUDA folder that torch would choose, or an empty string if it has no nvcc."""
    home = environment.get("CUDA_HOME") or environment.get("CUDA_PATH")
    if not home:
        nvcc = shutil.which("nvcc", path=environment.get("PATH"))
        home = str(Path(nvcc).parents[1]) if nvcc else "/usr/local/cuda"
    return home if os.path.exists(f"{home}/bin/nvcc") else ""


def _package_file(interpreter: Interpreter, name: str) -> str:
    return next(filter(None, (_read(Path(folder, name)) for folder in interpreter.search_path)), "")


def _read(path: Path) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.read(2**16)
    except OSError:
        return ""


def _first_match(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    return found[1] if found else ""
