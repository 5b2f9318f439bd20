"""Runs a job's nodes through an agent on each, which starts and watches that node's launcher."""

import time

from launcher.hosts.gpus import Gpu
from launcher.job.spec import Job
from launcher.store.run.folder import RunFolder
from launcher.supervisor.failures import Breakdown, launcher_failure
from launcher.supervisor.nodes import Nodes
from launcher.supervisor.remote.route import Route
from launcher.supervisor.remote.session import LOST_AFTER_S, NodesFailed, Session

# How long a restart waits for a lost node to come back.
_RETURN_S = 120


class AgentNodes(Nodes):
    detection_s = LOST_AFTER_S + 2

    def __init__(self, job: Job, folder: RunFolder, route: Route, port: int) -> None:
        """Set up the nodes. If `port` is 0, the first node finds a free port."""
        super().__init__(job, folder, route.environment)
        self.hosts = [host.name for host in route.hosts]
        self._route = route
        self._port = port
        self._session: Session | None = None
        self._signals: list[int] = []

    def start(self, restart: int, signals: list[int]) -> Breakdown | None:
        self._signals = signals
        deadline = time.monotonic()
        if restart:
            deadline += _RETURN_S
        while True:
            is_kept = self._session is not None
            self._session = self._session or Session(self._route, self.job.master_addr)
            try:
                master, port = self._session.find_master(self._route.sent, self._port)
                script = str(self.folder.launch_script)
                place = {"master": master, "port": port, "hosts": self.hosts}
                self._session.ask_all("launch", script=script, **place, is_warm=self.job.starts_warm)
                return None
            except NodesFailed as failed:
                self.close()
                if is_kept:
                    continue
                if signals or self.folder.messages.stop_requested() or time.monotonic() > deadline:
                    return Breakdown(str(failed), has_lost_nodes=failed.has_lost_nodes)
                time.sleep(2)

    def lost(self) -> Breakdown | None:
        assert self._session
        self._session.pump(0)
        # A scheduler that preempts a job signals its tasks, and not us.
        if self._session.signals and not self._signals:
            self._signals.append(self._session.signals[0])
        if faults := self._session.lost():
            error = f"Contact was lost. {NodesFailed(faults)}"
            return Breakdown(error, "the node or its link is down.", has_lost_nodes=True)
        return None

    def ended_launcher(self) -> Breakdown | None:
        assert self._session
        for node, code in self._session.launcher_codes.items():
            if code:
                name = f"The launcher on {self._session.names[node]}"
                return launcher_failure(name, code, self.folder.node_log(node))
        return None

    def place_of(self, rank: int) -> str:
        return f" on {self.hosts[self.job.layout.node_of(rank)]}"

    def troubled_gpus(self) -> list[tuple[str, Gpu]]:
        answers = self._session.ask("troubled_gpus", count=self.job.gpus)[0] if self._session else {}
        return [(host, Gpu(*card)) for host, answer in answers.items() for card in answer["cards"]]

    def keep_alive(self) -> None:
        if self._session:
            self._session.pump(0)

    def end(self) -> None:
        """End the ranks. The agents stay, with their warm processes, unless one of them is lost."""
        session = self._session
        if session and not session.lost() and not session.ask("end_attempt")[1]:
            session.launcher_codes.clear()
        else:
            self.close()

    def close(self) -> None:
        if self._session:
            self._session.close()
            self._session = None
