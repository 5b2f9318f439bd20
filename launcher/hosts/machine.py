"""Collects the facts about this machine that decide whether a job can run on it."""

import contextlib
import json
import os
import sys
import sysconfig
from typing import NamedTuple

from launcher.backends import framework_packages
from launcher.control_groups import usable_cores, usable_memory
from launcher.hosts.gpus import Gpus, find_gpus
from launcher.problems import Refusal

PACKAGES = (*framework_packages(), "numpy", "safetensors", "obstore", "tensorboard", "wandb", "mup", "transformers")


class Machine(NamedTuple):
    gpus: Gpus
    cores: int
    memory_bytes: int
    # None where there is no /dev/shm.
    shared_memory_bytes: int | None


def look_at_machine() -> Machine:
    shared = os.statvfs("/dev/shm") if os.path.isdir("/dev/shm") else None
    shared_bytes = shared.f_frsize * shared.f_blocks if shared else None
    return Machine(find_gpus(), usable_cores(), usable_memory(), shared_bytes)


def package_versions(search_path: list[str]) -> dict[str, str]:
    """Read the versions from the names of metadata folders. `importlib.metadata` would double our start-up time."""
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, search_path):
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder):
                stem, suffix = os.path.splitext(entry)
                name, *rest = stem.split("-")
                if suffix in (".dist-info", ".egg-info") and name.lower() in PACKAGES:
                    versions.setdefault(name.lower(), rest[0] if rest else "")
    return versions


class Interpreter(NamedTuple):
    search_path: list[str]
    # Where Python.h would be.
    headers: str


def look_at_interpreter(python: str | None) -> Interpreter:
    if python is None:
        return Interpreter(sys.path, sysconfig.get_path("include"))
    import subprocess

    probe = "import json, sys, sysconfig\n"
    probe += "print(json.dumps([sys.version_info[:2], sys.path[1:], sysconfig.get_path('include')]))"
    try:
        answer = subprocess.run([python, "-c", probe], capture_output=True, text=True, timeout=60, check=True)
        version, search_path, headers = json.loads(answer.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        fault = "does not run as Python" if os.path.exists(python) or "/" not in python else "does not exist"
        raise Refusal(f"--python {python} {fault}. Name an environment's bin/python.") from None
    if version < [3, 11]:
        raise Refusal(f"--python {python} is Python {version[0]}.{version[1]}, and the workers need 3.11 or newer.")
    return Interpreter(search_path, headers)
