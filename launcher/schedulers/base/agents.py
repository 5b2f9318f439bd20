"""Defines the base class of the schedulers that start an agent on each host of a list."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from launcher.job.environment import HOSTS_VARIABLE, sent_to_hosts
from launcher.job.hosts import Host
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.problems import Problem
from launcher.schedulers.base.scheduler import DirectScheduler, Placement
from launcher.store.run.folder import RunFolder
from launcher.supervisor.remote.container import START_S
from launcher.supervisor.remote.route import AGENT, Connection, Route

if TYPE_CHECKING:
    from launcher.supervisor.nodes import Nodes


class AgentScheduler(DirectScheduler):
    """Starts a small gptlaunch on each host, which examines the host and then runs its ranks."""

    # The listed hosts that the job does not use, including those that were lost.
    spares: Sequence[Host] = ()

    @abstractmethod
    def route(self, job: Job) -> Route:
        """Return the commands that start the agents."""

    def knock(self, host: Host) -> list[str]:
        """Return a command that succeeds if the host is up. Only a scheduler that `can_lose_hosts` needs this."""
        raise NotImplementedError

    def agent(self) -> list[str]:
        """Return the command of an agent, inside the container if there is one."""
        return self.container.agent() if self.container else list(AGENT)

    def route_by(self, job: Job, connections: Sequence[Connection], environment: Mapping[str, str]) -> Route:
        """Return a route for agents that do not inherit our variables."""
        route = Route(self.hosts, connections, environment, sent=sent_to_hosts(job, self.environment))
        return route._replace(start_s=START_S) if self.container else route

    def nodes(self, job: Job, folder: RunFolder, *, port_is_fixed: bool) -> "Nodes":
        from launcher.supervisor.remote.agent_nodes import AgentNodes

        return AgentNodes(job, folder, self.route(job), job.port if port_is_fixed else 0)

    @classmethod
    def place_on(
        cls, hosts: Sequence[Host], source: str, settings: Settings, environment: Mapping[str, str]
    ) -> Placement:
        """Place the job on the first --nodes of these hosts. `source` names the list in a message."""
        # A saved job's number of nodes suited its own hosts.
        if settings.origin("nodes") == "saved" and settings.is_newly_set("hostfile"):
            settings = settings.without("nodes")
        settings = settings.with_defaults(nodes=len(hosts))
        if share := environment.get(HOSTS_VARIABLE):
            hosts = [host for host in hosts if host.label in share.split()]
        chosen = [host for host in hosts if host.label not in settings["lost_hosts"]][: settings["nodes"]]
        taken = set(chosen)
        scheduler = cls(environment, chosen)
        scheduler.spares = [host for host in hosts if host not in taken]
        if settings["nodes"] > len(hosts):
            noun = "hosts" if len(hosts) > 1 else "host"
            message = f"--nodes is {settings['nodes']}, and {source} has {len(hosts)} {noun}."
            return Placement(scheduler, settings, (Problem(message, ({"nodes": len(hosts)},)),))
        slots = sorted((host.slots, host.name) for host in scheduler.hosts if host.slots)
        if not slots:
            return Placement(scheduler, settings)
        fewest, name = slots[0]
        most, _ = slots[-1]
        settings = settings.with_defaults(gpus=most)
        if settings["gpus"] > fewest:
            message = f"Every node runs {settings['gpus']} ranks, and {source} gives {name} {fewest} slots."
            return Placement(scheduler, settings, (Problem(message, ({"gpus": fewest},)),))
        return Placement(scheduler, settings)
