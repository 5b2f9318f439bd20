"""Compiles `device.cpp` against the installed torch, and keeps the result in the user's cache."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from .errors import Unsupported

_SOURCE = Path(__file__).with_name("device.cpp")


def cache_folder() -> Path:
    """Return gptlaunch's cache, or the temporary folder if that cannot be written to."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gptlaunch")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.gettempdir())
    return folder if os.access(folder, os.W_OK) else Path(tempfile.gettempdir())


def built_library() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise Unsupported("This Python has no torch. Install it, or name another with --python.")
    torch = Path(spec.origin).parent
    inputs = _SOURCE.read_bytes() + (torch / "version.py").read_bytes() + os.fsencode(torch)
    library = cache_folder() / f"pretend-gpu-{hashlib.sha256(inputs).hexdigest()[:16]}.so"
    if not library.exists():
        _compile(torch, library)
    return library


def _compile(torch: Path, library: Path) -> None:
    compiler = next(filter(None, map(shutil.which, (os.environ.get("CXX", "c++"), "g++", "clang++"))), None)
    if compiler is None:
        raise Unsupported(
            "A C++ compiler is needed once for each version of torch. Install g++ 10 or newer, "
            "as with `apt install g++`, `dnf install gcc-c++` or `conda install cxx-compiler`."
        )
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        draft = Path(folder, library.name)
        compiling = [compiler, "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{torch}/include", str(_SOURCE)]
        linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu", "-o", str(draft)]
        done = subprocess.run([*compiling, *linking], capture_output=True, text=True, errors="replace")
        if done.returncode:
            first_error = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr[-300:])
            raise Unsupported(
                f"{compiler} cannot build the pretend GPU: {first_error}. It needs g++ 10 or newer, which CXX can "
                "name, and torch 2.11 or newer."
            )
        draft.replace(library)
