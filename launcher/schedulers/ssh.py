"""`--launcher ssh` opens one connection to each host of a hostfile."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from launcher.job.environment import forwarded
from launcher.job.hosts import Host, read_hostfile
from launcher.job.secrets import is_secret
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.problems import Problem
from launcher.schedulers.base.agents import AgentScheduler
from launcher.schedulers.base.scheduler import Placement
from launcher.supervisor.remote.route import DISK_AGENT, Connection, Reach, Route

_CONNECT_S = 20
# The interpreter, or the container, may need these to start at all.
_FOR_PYTHON = re.compile("LD_LIBRARY_PATH|PYTHONPATH")
_FOR_RUNTIMES = re.compile(r"PATH|APPTAINER_\w+")


class Ssh(AgentScheduler):
    title = "ssh"
    runtimes = ("docker", "apptainer")
    can_lose_hosts = True

    @classmethod
    def place(cls, settings: Settings, environment: Mapping[str, str]) -> Placement:
        if "hostfile" not in settings:
            return Placement(cls(environment), settings)
        hosts = read_hostfile(Path(settings["hostfile"]))
        return cls.place_on(hosts, settings["hostfile"], settings, environment)

    def check_here(self, job: Job) -> Iterator[Problem]:
        if not self.hosts:
            yield Problem("--launcher ssh needs hosts. Give --hostfile FILE.")
        yield from super().check_here(job)

    def exported(self, job: Job) -> dict[str, str]:
        passed_on = forwarded(job, self.environment)
        return {name: value for name, value in passed_on.items() if name not in job.env and not is_secret(name, value)}

    def route(self, job: Job) -> Route:
        return self._route_to(job, self.agent())

    def reach(self, job: Job) -> Reach:
        # A container mounts gptlaunch and the run folder from a host that has both.
        return Reach() if job.image else Reach(self._route_to(job, DISK_AGENT))

    def _route_to(self, job: Job, agent: Sequence[str]) -> Route:
        commands = [self._command(host, [*agent, str(node)]) for node, host in enumerate(self.hosts)]
        connections = [Connection(command, range(node, node + 1)) for node, command in enumerate(commands)]
        return self.route_by(job, connections, self.environment)

    def knock(self, host: Host) -> list[str]:
        return [*self._ssh(host), "true"]

    @staticmethod
    def _ssh(host: Host) -> list[str]:
        """Return the ssh command for a host. Host-key checking and all else is left to the user's ssh configuration."""
        command = ["ssh", "-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={_CONNECT_S}"]
        if host.port:
            command += ["-p", str(host.port)]
        if host.user:
            command += ["-l", host.user]
        return [*command, "--", host.name]

    def _command(self, host: Host, agent: Sequence[str]) -> list[str]:
        needed = _FOR_RUNTIMES if self.container else _FOR_PYTHON
        variables = [
            f"{name}={value}"
            for name, value in self.environment.items()
            if needed.fullmatch(name) and not (self.container and is_secret(name, value))
        ]
        # The remote shell sees only quoted words.
        remote = shlex.join(["exec", "env", *variables, *agent])
        return [*self._ssh(host), remote]


SCHEDULER = Ssh
