"""Finds a host's InfiniBand, RoCE and EFA devices, and what would make NCCL silently fall back to TCP."""

import contextlib
import ctypes
import os
import re
import resource
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

DEVICES = Path("/sys/class/infiniband")
VERBS = Path("/dev/infiniband")
SITE_CONF = Path("/etc/nccl.conf")
_CAP_IPC_LOCK = 14


def with_nccl_conf(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables as NCCL sees them. The environment wins over the user's file, and that over the site's."""
    settings = dict(environment)
    for path in (Path(environment.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")), SITE_CONF):
        with contextlib.suppress(OSError):
            for name, value in re.findall(r"(?m)^(NCCL_\w+)=(.*)", path.read_text(errors="replace")):
                settings.setdefault(name, value)
    return settings


def lockable_bytes() -> int | None:
    """Return how much memory a rank may pin for the network once it has raised its limit, or None for any amount."""
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    with contextlib.suppress(OSError):
        capabilities = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
        # A capability that was granted only inside a user namespace does not lift the limit.
        is_real = Path("/proc/self/uid_map").read_text().split()[2:3] == [str(2**32 - 1)]
        if is_real and int(capabilities[0], 16) >> _CAP_IPC_LOCK & 1:
            return None
    return None if hard == resource.RLIM_INFINITY else hard


def active_devices() -> dict[str, str]:
    """Return the kind of each active RDMA device, by the device's name."""
    found = {}
    for state in sorted(DEVICES.glob("*/ports/*/state")):
        device = state.parents[2]
        with contextlib.suppress(OSError):
            if "ACTIVE" in state.read_text():
                found[device.name] = _kind(device, state.parent)
    return found


def _kind(device: Path, port: Path) -> str:
    if (device / "device/driver").resolve().name == "efa":
        return "EFA"
    return "RoCE" if (port / "link_layer").read_text().strip() == "Ethernet" else "InfiniBand"


def obstacles(devices: Mapping[str, str], environment: Mapping[str, str]) -> Iterator[str]:
    """Yield each thing that keeps NCCL from using these devices, with its remedy."""
    if not devices:
        return
    if environment.get("NCCL_NET", "").lower() == "socket":
        yield "NCCL_NET is Socket. Unset it."
    if not any(VERBS.glob("uverbs*")):
        yield f"{VERBS} is not there. Give --mount {VERBS} in a container, or the device's --resource on Kubernetes."
    if "EFA" in devices.values():
        plugins = _plugin_names(environment.get("NCCL_NET_PLUGIN", ""))
        if not _has_library(plugins, environment):
            yield "NCCL's plugin for it is not found. Install aws-ofi-nccl, and put its folder on LD_LIBRARY_PATH."
        return
    if environment.get("NCCL_IB_DISABLE", "0") not in ("", "0"):
        yield "NCCL_IB_DISABLE is set. Unset it."
    if not any(_is_chosen(name, environment.get("NCCL_IB_HCA", "")) for name in devices):
        yield f"NCCL_IB_HCA={environment['NCCL_IB_HCA']} leaves none of them. Fix or unset it."
    if not _has_library(["libibverbs.so", "libibverbs.so.1"], environment):
        yield "libibverbs is not installed. Install it with its providers, as rdma-core has them."


def _is_chosen(device: str, choice: str) -> bool:
    """Return whether NCCL_IB_HCA selects a device. It lists prefixes, or exact names after "=", and "^" excludes."""
    names = [entry.partition(":")[0] for entry in choice.lstrip("^=").split(",")]
    is_listed = device in names if "=" in choice[:2] else device.startswith(tuple(names))
    return is_listed != choice.startswith("^")


def _plugin_names(chosen: str) -> list[str]:
    names = [name for name in chosen.split(",") if name]
    if not names:
        return ["libnccl-net.so"]
    return [*names, *(f"libnccl-net-{name}.so" for name in names)]


def _has_library(names: Sequence[str], environment: Mapping[str, str]) -> bool:
    folders = filter(None, environment.get("LD_LIBRARY_PATH", "").split(":"))
    if any(os.path.isfile(os.path.join(folder, name)) for folder in folders for name in names):
        return True
    for name in names:
        with contextlib.suppress(OSError):
            return bool(ctypes.CDLL(name))
    return False
