"""Describes how to start an agent on each of a job's hosts."""

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launcher.job.hosts import Host

# The agent takes its node's number as an argument, or else from Slurm.
AGENT = (sys.executable, "-P", "-m", "launcher.supervisor.remote.agent")
DISK_AGENT = (sys.executable, "-P", "-m", "launcher.supervisor.storing.node")
# Each end sends a heartbeat every BEAT_S. An agent that hears nothing for SILENCE_S ends what it has started.
BEAT_S = 2
SILENCE_S = 20


class Connection(NamedTuple):
    """Holds a command that runs `AGENT` on these nodes, with the agents' input and output as its own."""

    command: list[str]
    nodes: range


class Route(NamedTuple):
    hosts: Sequence[Host]
    connections: Sequence[Connection]
    # What the commands run with here, and the variables that the agents are sent because they do not inherit them.
    environment: Mapping[str, str]
    sent: Mapping[str, str]
    # How long an agent may take to send its first message.
    start_s: float = 90


class Reach(NamedTuple):
    """Says how the nodes are reached that may lack the supervisor's run folder."""

    # These commands each start `DISK_AGENT` on one host.
    route: Route | None = None
    # If this is set, the other nodes connect by themselves, within that many seconds.
    join_s: float | None = None
