"""`--launcher local` runs the ranks on this machine, as the whole job or as one node of it."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, ClassVar

from launcher.backends.starters import Rendezvous
from launcher.job.hosts import Host
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.problems import Problem, flag
from launcher.schedulers.base.agents import AgentScheduler
from launcher.schedulers.base.scheduler import DirectScheduler, Placement
from launcher.store.run.folder import RunFolder
from launcher.supervisor.remote.route import Connection, Reach, Route

if TYPE_CHECKING:
    from launcher.supervisor.nodes import Nodes
    from launcher.supervisor.outcome import Outcome


class ThisMachine(DirectScheduler):
    """Starts ranks on the machine that gptlaunch runs on."""

    title = "this machine"

    def rendezvous(self, job: Job) -> Rendezvous:
        return super().rendezvous(job)._replace(port=str(job.port))


class Local(ThisMachine):
    """Runs the whole job here."""

    runtimes: ClassVar[tuple[str, ...]] = ("docker", "apptainer")

    @classmethod
    def place(cls, settings: Settings, environment: Mapping[str, str]) -> Placement:
        if "node_rank" in settings and settings["nodes"] > 1:
            return Placement(NodeRank(environment), settings)
        if settings["image"]:
            return Placement(LocalInImage(environment), settings)
        return Placement(Local(environment), settings)

    def check_here(self, job: Job) -> Iterator[Problem]:
        if job.nodes > 1:
            ways = "--hostfile FILE, --launcher slurm, or --node-rank on each node"
            yield Problem(f"--nodes {job.nodes} needs hosts. Give {ways}.")
        yield from super().check_here(job)

    def nodes(self, job: Job, folder: RunFolder, *, port_is_fixed: bool) -> "Nodes":
        from launcher.supervisor.nodes import Nodes

        return Nodes(job, folder, self.environment)


class LocalInImage(AgentScheduler, Local):
    """Runs the whole job in a container here, which it treats as a host of its own with an agent in it."""

    def route(self, job: Job) -> Route:
        route = self.route_by(job, [Connection([*self.agent(), "0"], range(1))], self.environment)
        return route._replace(hosts=[Host(os.uname().nodename)])

    def nodes(self, job: Job, folder: RunFolder, *, port_is_fixed: bool) -> "Nodes":
        # `launch.sh` names the port.
        return super().nodes(job, folder, port_is_fixed=True)


class NodeRank(ThisMachine):
    """Runs one node of the job. With `--node-rank`, another scheduler starts one gptlaunch on each node."""

    # How long the nodes wait for one another. None means the usual time.
    join_s: ClassVar[float | None] = None

    def fixes_port(self, settings: Settings) -> bool:
        return "port" in settings

    def check(self, job: Job, settings: Settings) -> Iterator[Problem]:
        missing = tuple(name for name in ("master_addr", "out", "port") if not settings[name])
        if job.store:
            # Node 0 tells the others the rest.
            missing = () if job.master_addr else ("master_addr",)
        if missing:
            message = f"With --node-rank, every node needs the same {', '.join(map(flag, missing))}."
            yield Problem(message, reads=missing)

    def nodes(self, job: Job, folder: RunFolder, *, port_is_fixed: bool) -> "Nodes":
        from launcher.supervisor.peers import PeerNodes, join_limit

        return PeerNodes(job, folder, self.environment, self.join_s or join_limit(job))

    def reach(self, job: Job) -> Reach:
        from launcher.supervisor.peers import join_limit

        return Reach(join_s=self.join_s or join_limit(job))

    def follow(self, job: Job, folder: RunFolder) -> "Outcome":
        """Run a node other than the first, following node 0 until the job ends."""
        from launcher.supervisor.peers import follow, join_limit

        return follow(job, folder, self.environment, join_limit(job))


SCHEDULER = Local
