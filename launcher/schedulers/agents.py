"""What the launchers share that start an agent on each of a list of hosts."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from launcher.job.environment import forwarded
from launcher.job.hosts import Host
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.problems import Problem
from launcher.schedulers.base import Launcher, Placement
from launcher.store.run.folder import RunFolder
from launcher.supervisor.remote.container import START_S
from launcher.supervisor.remote.route import AGENT, Connection, Route

if TYPE_CHECKING:
    from launcher.supervisor.nodes import Nodes


class AgentLauncher(Launcher):
    @abstractmethod
    def route(self, job: Job) -> Route: ...

    def agent(self) -> list[str]:
        return self.container.agent() if self.container else list(AGENT)

    def route_by(self, job: Job, connections: Sequence[Connection], environment: Mapping[str, str]) -> Route:
        """For agents that do not inherit our variables."""
        route = Route(self.hosts, connections, environment, sent=forwarded(job, self.environment))
        return route._replace(start_s=START_S) if self.container else route

    def nodes(self, job: Job, folder: RunFolder, *, port_is_fixed: bool) -> "Nodes":
        from launcher.supervisor.remote.agent_nodes import AgentNodes

        return AgentNodes(job, folder, self.route(job), job.port if port_is_fixed else 0)

    @classmethod
    def place_on(
        cls, hosts: Sequence[Host], source: str, settings: Settings, environment: Mapping[str, str]
    ) -> Placement:
        """Takes the first --nodes of them. `source` names the list in a message."""
        # A saved job's number of nodes suited its own hosts.
        if settings.origin("nodes") == "saved" and settings.is_newly_set("hostfile"):
            settings = settings.without("nodes")
        settings = settings.with_defaults(nodes=len(hosts))
        chosen = [host for host in hosts if host.label not in settings["lost_hosts"]][: settings["nodes"]]
        taken = set(chosen)
        launcher = cls(environment, chosen, [host for host in hosts if host not in taken])
        if settings["nodes"] > len(hosts):
            noun = "hosts" if len(hosts) > 1 else "host"
            message = f"--nodes is {settings['nodes']}, and {source} has {len(hosts)} {noun}."
            return Placement(launcher, settings, (Problem(message, ({"nodes": len(hosts)},)),))
        slots = sorted((host.slots, host.name) for host in launcher.hosts if host.slots)
        if not slots:
            return Placement(launcher, settings)
        fewest, name = slots[0]
        most, _ = slots[-1]
        settings = settings.with_defaults(gpus=most)
        if settings["gpus"] > fewest:
            message = f"Every node runs {settings['gpus']} ranks, and {source} gives {name} {fewest} slots."
            return Placement(launcher, settings, (Problem(message, ({"gpus": fewest},)),))
        return Placement(launcher, settings)
