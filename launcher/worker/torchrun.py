"""Runs torchrun for a job on one machine. Left to itself, torch's rendezvous server listens on every interface.

It is run and loaded by path, so it imports only the standard library and torch.
"""

import contextlib
import functools
import socket
from typing import Any

_LOOPBACK = "127.0.0.1"
_FIRST_ARGUMENTS = ("host_name", "port", "world_size", "is_master")


def keep_to_loopback(distributed: Any) -> None:
    """Make a TCPStore that is reached at 127.0.0.1 listen only there. Before torch 2.1 that is not possible."""
    if not distributed.is_available() or "master_listen_fd" not in distributed.TCPStore.__init__.__doc__:
        return
    start = distributed.TCPStore.__init__

    @functools.wraps(start)
    def start_on_loopback(store: Any, *given: Any, **named: Any) -> None:
        asked = dict(zip(_FIRST_ARGUMENTS, given, strict=False)) | named
        if asked.get("is_master") and asked["host_name"] == _LOOPBACK and asked["port"]:
            # If the port is taken, torch either shares this process's server or reports that.
            with contextlib.suppress(OSError):
                if named.get("master_listen_fd") is None:
                    named["master_listen_fd"] = socket.create_server((_LOOPBACK, asked["port"])).detach()
        start(store, *given, **named)

    distributed.TCPStore.__init__ = start_on_loopback


if __name__ == "__main__":
    import torch.distributed.run

    keep_to_loopback(torch.distributed)
    torch.distributed.run.main()
