"""Gathers what one host reports about itself. The same code runs here and, through the agent, on every other host."""

import contextlib
import os
import shutil
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from launcher.hosts import fabric
from launcher.hosts.gpus import Driver, Gpu, Gpus
from launcher.hosts.machine import Machine, look_at_interpreter, look_at_machine, package_versions
from launcher.hosts.toolchain import Toolchain, look_at_toolchain
from launcher.problems import Refusal
from launcher.store.files import afresh

# A file server may take this long to show one host a file that another has written.
_SHARING_DELAY_S = 5
# For each device: the variable that names its compiler, then those tried without it. Triton builds its launchers in C.
_COMPILERS = {"cpu": ("CXX", "g++"), "cuda": ("CC", "gcc", "clang")}
INTERFACE_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")


class Questions(NamedTuple):
    python: str | None
    side_packages: str | None
    # Paths that the job reads.
    paths: list[str]
    # The nearest existing folder of each place that the job writes to, and files just written there to prove sharing.
    folders: list[str]
    markers: list[str]
    # Where a container has those folders mounted.
    mounted_at: Mapping[str, str] = {}

    def as_seen(self, path: str) -> str:
        """Return the path at which this process sees one of the folders, or a marker in it."""
        if path in self.mounted_at:
            return self.mounted_at[path]
        folder, name = os.path.split(path)
        return os.path.join(self.mounted_at.get(folder, folder), name)


class Facts(NamedTuple):
    machine: Machine
    # None if the packages were not looked at, or if the interpreter does not run.
    packages: dict[str, str] | None
    python_fault: str | None
    interfaces: list[str]
    interface_choices: dict[str, str]
    # Each path's size; -1 for a folder, and None if it is missing.
    sizes: dict[str, int | None]
    # Each folder's free bytes; None if it cannot be written to.
    free_bytes: dict[str, int | None]
    unseen_markers: list[str]
    # The devices for which torch.compile would find its compiler.
    compiles_for: list[str]
    # The kind of each RDMA device, and what keeps NCCL from them.
    fabric: dict[str, str]
    fabric_obstacles: list[str]
    lockable_bytes: int | None
    toolchain: Toolchain

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Facts":
        (cards, selection, fault, driver), *others = fields[0]
        visible = tuple(Gpu(name, uuid, tuple(capability), *rest) for name, uuid, capability, *rest in cards)
        if driver:
            driver = Driver(driver[0], tuple(driver[1]))
        gpus = Gpus(visible, selection, fault, driver)
        return cls._make([Machine(gpus, *others), *fields[1:-1], Toolchain(*fields[-1])])


def gather_facts(questions: Questions, environment: Mapping[str, str], *, may_start_python: bool = True) -> Facts:
    packages = fault = None
    toolchain = Toolchain()
    if questions.python is None or may_start_python or not os.path.exists(questions.python):
        try:
            side = [questions.side_packages] if questions.side_packages else []
            interpreter = look_at_interpreter(questions.python)
            first = environment.get("PYTHONPATH", "").split(os.pathsep)
            packages = package_versions([*side, *first, *interpreter.search_path])
            toolchain = look_at_toolchain(interpreter, environment)
        except Refusal as refusal:
            fault = str(refusal)
    interfaces = []
    with contextlib.suppress(OSError):
        interfaces = [name for _, name in socket.if_nameindex()]
    deadline = time.monotonic() + _SHARING_DELAY_S
    devices = fabric.active_devices()
    environment = fabric.with_nccl_conf(environment)
    return Facts(
        look_at_machine(),
        packages,
        fault,
        interfaces,
        {name: environment[name] for name in INTERFACE_VARIABLES if environment.get(name)},
        {path: _size(path) for path in questions.paths},
        {folder: _free_bytes(questions.as_seen(folder)) for folder in questions.folders},
        [marker for marker in questions.markers if not _appears(questions.as_seen(marker), deadline)],
        [device for device in _COMPILERS if _has_compiler(device, environment)],
        devices,
        list(fabric.obstacles(devices, environment)),
        fabric.lockable_bytes(),
        toolchain,
    )


def nearest_existing(path: str) -> str:
    return next(str(folder) for folder in (Path(path), *Path(path).parents) if os.path.exists(folder))


def _has_compiler(device: str, environment: Mapping[str, str]) -> bool:
    variable, *usual = _COMPILERS[device]
    names = [environment[variable]] if environment.get(variable) else usual
    return any(shutil.which(name, path=environment.get("PATH")) for name in names)


def _size(path: str) -> int | None:
    if not os.access(path, os.R_OK):
        return None
    return -1 if os.path.isdir(path) else os.path.getsize(path)


def _free_bytes(folder: str) -> int | None:
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        return None
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize


def _appears(marker: str, deadline: float) -> bool:
    while not afresh(Path(marker)).exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True
