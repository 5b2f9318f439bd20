"""Finds the memory and the cores that this process may use.

The host's totals hide the limits of a container or a Slurm job, so the control groups are read too.
"""

import contextlib
import os
from pathlib import Path

CONTROL_GROUPS = Path("/sys/fs/cgroup")
OWN_GROUPS = Path("/proc/self/cgroup")


def usable_memory() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for group in _control_groups():
        for limit in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                memory = min(memory, int((group / limit).read_text()))
    return memory


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (os.cpu_count() or 1)
    for group in _control_groups():
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, (group / "cpu.max").read_text().split())
            cores = min(cores, max(1, quota // period))
    return cores


def _control_groups() -> list[Path]:
    """Return this process's control groups and all their ancestors, for both cgroup v1 and v2."""
    groups = [CONTROL_GROUPS, CONTROL_GROUPS / "memory"]
    with contextlib.suppress(OSError, ValueError):
        for line in OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            if controllers in ("", "memory"):
                groups += [CONTROL_GROUPS / controllers / group for group in (own, *own.parents)]
    return groups
