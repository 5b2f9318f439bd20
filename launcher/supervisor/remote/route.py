"""How to start an agent on each of a job's hosts."""

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launcher.job.hosts import Host

# It takes its node's number as an argument, or else from Slurm.
AGENT = (sys.executable, "-P", "-m", "launcher.supervisor.remote.agent")
# Each end speaks this often, and an agent that hears nothing for this long ends what it has started.
BEAT_S = 2
SILENCE_S = 20


class Connection(NamedTuple):
    """A command that runs `AGENT` on these nodes, with their input and output as its own."""

    command: list[str]
    nodes: range


class Route(NamedTuple):
    hosts: Sequence[Host]
    connections: Sequence[Connection]
    # What the commands run with here, and the variables that the agents are sent because they do not inherit them.
    environment: Mapping[str, str]
    sent: Mapping[str, str]
    # How long an agent may take to say its first word.
    start_s: float = 90
