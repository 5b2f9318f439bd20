"""Chooses the network interface and the addresses that a job uses on a host."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterable, Mapping

import psutil

from launcher.hosts.fabric import with_nccl_conf


def node_environment(environment: Mapping[str, str], node: int, master: str, port: int) -> dict[str, str]:
    """Return what `launch.sh` is started with on one node of several."""
    env = {**environment, "NODE_RANK": str(node), "MASTER_ADDR": master, "GPTLAUNCH_PORT": str(port)}
    # Left to themselves, gloo offers the address of the host's own name, and NCCL that of any interface that is up.
    if interface := _interface_towards(master):
        env.setdefault("GLOO_SOCKET_IFNAME", interface)
        if "NCCL_SOCKET_IFNAME" not in with_nccl_conf(environment):
            env["NCCL_SOCKET_IFNAME"] = f"={interface}"
    return env


def resolve(host: str) -> str | None:
    """Return the address that a name has on this host."""
    with contextlib.suppress(OSError):
        return str(socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)[0][4][0])
    return None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def address_for_all(addresses: Iterable[str]) -> str:
    """Choose among the addresses that the nodes have for node 0. Its own name often stands for loopback there."""
    return min(addresses, key=is_loopback)


def network_identity() -> str:
    """Return a text that two processes share if, and only if, they share a loopback interface."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/net')}"


def _interface_towards(host: str) -> str | None:
    with contextlib.suppress(OSError):
        family, *_, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        # Connecting a datagram socket only consults the routing table.
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            own = probe.getsockname()[0]
        return next((n for n, found in psutil.net_if_addrs().items() if own in (a.address for a in found)), None)
    return None
