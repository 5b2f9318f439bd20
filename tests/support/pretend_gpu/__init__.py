"""Runs a job's CUDA branches on torch's CPU build. Its tensors hold real values in host memory, labelled as a GPU's.

`device.cpp` and `labels.py` make the labels, `rules.py` computes under CUDA's rules, and `runtime.py` stands in for
`torch.cuda` and NCCL. `waits.py` notes where the host would wait. docs/measurements.md says what all this can show.
"""

import importlib.util
import shutil
import subprocess
from pathlib import Path

from launcher.hosts.machine import look_at_interpreter
from launcher.hosts.toolchain import look_at_toolchain

LIBRARY_VARIABLE = "PRETEND_GPU_LIBRARY"


def obstacle():
    """Why it cannot run here, if it cannot."""
    toolchain = look_at_toolchain(look_at_interpreter(None), {})
    if toolchain.torch_cuda:
        return f"the pretend GPU takes CUDA's place in torch, and torch {toolchain.torch} is a CUDA build"
    if not shutil.which("g++"):
        return "the pretend GPU needs g++"
    return None


def build(folder):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    library = folder / "pretend_gpu.so"
    compiling = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", Path(__file__).with_name("device.cpp")]
    linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu", "-o", library]
    subprocess.run([*compiling, *linking], check=True)
    return library
