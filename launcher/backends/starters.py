"""Builds the commands of the frameworks' own programs that start a node's ranks."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from launcher.job.spec import Job
from launcher.templating import in_run_folder


class Rendezvous(NamedTuple):
    """Holds the rendezvous as words of a command. On a cluster they are variables, set for each node as it starts."""

    node_rank: str
    address: str
    port: str


class Starter(ABC):
    name: str
    # This module is run if the command is not installed.
    module: str
    overwrites_visible_devices = False

    @abstractmethod
    def command(self, job: Job, rendezvous: Rendezvous, program: list[str]) -> list[str]: ...

    def files(self, job: Job) -> dict[str, str]:
        return {}


class Torchrun(Starter):
    name = "torchrun"
    module = "torch.distributed.run"

    def command(self, job: Job, rendezvous: Rendezvous, program: list[str]) -> list[str]:
        # torchrun treats each argument as a template, in which `$$` stands for a dollar.
        escaped = [word.replace("$", "$$") for word in program]
        return [
            self.name,
            *("--nnodes", str(job.nodes), "--nproc_per_node", str(job.gpus), "--node_rank", rendezvous.node_rank),
            *("--master_addr", rendezvous.address, "--master_port", rendezvous.port, "--no_python"),
            *escaped,
        ]


class DeepSpeedStarter(Starter):
    name = "deepspeed"
    module = "deepspeed.launcher.runner"
    overwrites_visible_devices = True

    def command(self, job: Job, rendezvous: Rendezvous, program: list[str]) -> list[str]:
        # Without a hostfile option, deepspeed would pick up a site's /job/hostfile.
        place = ["--hostfile", "/dev/null"]
        if job.nodes > 1:
            place = ["--hostfile", in_run_folder(job.out, "hostfile"), "--no_ssh", "--node_rank", rendezvous.node_rank]
        return [
            self.name,
            *("--num_nodes", str(job.nodes), "--num_gpus", str(job.gpus), *place),
            *("--master_addr", rendezvous.address, "--master_port", rendezvous.port, "--no_local_rank", "--no_python"),
            *program,
        ]

    def files(self, job: Job) -> dict[str, str]:
        """Return a hostfile for several nodes. With --no_ssh, deepspeed counts its lines and contacts no name."""
        if job.nodes == 1:
            return {}
        return {"hostfile": "".join(f"node{node} slots={job.gpus}\n" for node in range(job.nodes))}
