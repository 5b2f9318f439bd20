"""Chooses and reserves the rendezvous port."""

import contextlib
import random
import socket

from launcher.problems import Problem, Refusal

# Linux hands out ports from 32768 on to any program, which could then take one that a `launch.sh` names for later.
# torch's own default is 29500, and Kubernetes takes those from 30000 on.
_OUR_PORTS = range(20000, 29500)
_TRIES = 50


def reserve_port(port: int = 0) -> socket.socket:
    """Bind to this port, or to a free one, without listening.

    While the socket is open no other job chooses the port. Yet this job's own server, which also sets SO_REUSEADDR,
    can listen on it.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        holder.bind(("", port or _unused_port()))
    except OSError as error:
        holder.close()
        if not port:
            raise
        with reserve_port() as free:
            message = f"Port {port} cannot be used: {error.strerror}. Without --port, a free one is chosen."
            raise Refusal(Problem(message, ({"port": free.getsockname()[1]},))) from None
    return holder


def _unused_port() -> int:
    """Return 0 if none is found, which leaves the choice to the system."""
    for port in random.SystemRandom().sample(_OUR_PORTS, _TRIES):
        # Without SO_REUSEADDR, this also fails on a port that another job has reserved.
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            return port
    return 0
