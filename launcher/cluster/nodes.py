"""The ways of starting `launch.sh` on a job's nodes, behind the one interface that the supervisor uses."""

import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from launcher.cluster.failures import Breakdown, launcher_failure
from launcher.cluster.processes import ProcessTree
from launcher.job.environment import forwarded
from launcher.job.hosts import Host
from launcher.job.spec import Job
from launcher.store.run_folder import RunFolder

if TYPE_CHECKING:
    from launcher.cluster.session import Session

# How long a restart waits for a lost node to come back.
_RETURN_S = 120


class Nodes:
    """This machine alone."""

    # How long after a node's death the ranks' complaints about it may come before we know of it ourselves.
    detection_s = 0.0

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job, self.folder = job, folder
        self.tree: ProcessTree | None = None

    def start(self, restart: int, signals: list[int]) -> Breakdown | None:
        self.tree = ProcessTree(["bash", str(self.folder.launch_script)], self.folder.launcher_log)
        return None

    def lost(self) -> Breakdown | None:
        """Also keeps the connections alive, so it is called at every turn."""
        return None

    def ended_launcher(self) -> Breakdown | None:
        if self.tree is None or (code := self.tree.poll()) is None:
            return None
        return launcher_failure("The launcher", code, self.folder.launcher_log, self.tree.log_offset)

    def place_of(self, rank: int) -> str:
        return ""

    def end(self) -> None:
        if self.tree:
            self.tree.end()

    def finish(self, exit_code: int) -> None:
        """No attempt will follow."""


class AgentNodes(Nodes):
    """Hosts that are reached through ssh or srun."""

    def __init__(self, job: Job, folder: RunFolder, hosts: Sequence[Host], port: int) -> None:
        from launcher.cluster.session import LOST_AFTER_S

        super().__init__(job, folder)
        self.hosts, self.port = hosts, port
        self.detection_s = LOST_AFTER_S + 2
        self.session: Session | None = None
        self._signals: list[int] = []

    def start(self, restart: int, signals: list[int]) -> Breakdown | None:
        from launcher.cluster.session import NodesFailed, Session

        self._signals, deadline = signals, time.monotonic() + _RETURN_S * (restart > 0)
        # srun passes on the whole environment itself.
        env = forwarded(self.job, os.environ) if self.job.launcher == "ssh" else {}
        while True:
            self.session = Session(self.job, self.hosts)
            try:
                master, port = self.session.find_master(env, self.port)
                self.session.ask_all("launch", script=str(self.folder.launch_script), master=master, port=port)
                return None
            except NodesFailed as failed:
                self.end()
                if signals or self.folder.stop_requested() or time.monotonic() > deadline:
                    return Breakdown(str(failed))
                time.sleep(2)

    def lost(self) -> Breakdown | None:
        from launcher.cluster.session import NodesFailed

        assert self.session
        self.session.pump(0)
        # Slurm signals the tasks, and not us, when it preempts a job.
        self._signals += self.session.signals[: not self._signals]
        faults = self.session.lost()
        return (
            Breakdown(f"Contact was lost. {NodesFailed(faults)}", "the node or its link is down.") if faults else None
        )

    def ended_launcher(self) -> Breakdown | None:
        assert self.session
        for node, code in self.session.launcher_codes.items():
            if code:
                log = self.folder.logs / f"launcher-{node}.log"
                return launcher_failure(f"The launcher on {self.session.names[node]}", code, log)
        return None

    def place_of(self, rank: int) -> str:
        return f" on {self.hosts[rank // self.job.gpus].name}"

    def end(self) -> None:
        if self.session:
            self.session.close()
            self.session = None
