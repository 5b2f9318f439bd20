"""Decides how a job is launched and on which hosts, from its options and from a Slurm allocation around us."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from launcher.job.hosts import Host, expand_node_list, read_hostfile
from launcher.job.problems import Problem, Refusal, brief, flag
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.job.values import slurm_seconds

_FOR_SBATCH = ("partition", "account", "time", "sbatch", "name", "wait")
# Slurm checks time limits only every so often, and may send its warning this much early.
_SLURM_SLACK_S = 60


class Placement(NamedTuple):
    # local, part (one node of several, under another scheduler), ssh, srun or sbatch.
    mode: str = "local"
    hosts: tuple[Host, ...] = ()

    @property
    def is_remote(self) -> bool:
        return self.mode in ("ssh", "srun")


def place(settings: Settings) -> Placement:
    """Also gives `launcher`, `nodes` and `gpus` the defaults that follow from the hosts."""
    if "node_rank" in settings and settings.origin("hostfile") not in (None, "saved"):
        raise Refusal("--hostfile starts every node from here, and --node-rank starts only this one. Give one of them.")
    launcher = settings.values.get("launcher") or _infer_launcher(settings)
    settings.defaults["launcher"] = launcher
    for name, own in (("hostfile", "ssh"), ("node_rank", "local")):
        # A saved job's way of launching gives way to a new one.
        if name in settings and launcher != own and settings.origin(name) == "saved":
            del settings.values[name]
        elif name in settings and launcher != own:
            raise Refusal(Problem(f"{flag(name)} does not go with --launcher {launcher}.", ({"launcher": own},)))
    if launcher == "local":
        return Placement("part" if "node_rank" in settings and settings["nodes"] > 1 else "local")
    if launcher == "slurm" and "SLURM_JOB_ID" not in os.environ:
        return Placement("sbatch")
    if launcher == "slurm":
        return Placement("srun", _take(settings, _allocated_hosts(), "this Slurm allocation"))
    if "hostfile" not in settings:
        return Placement("ssh")
    return Placement("ssh", _take(settings, read_hostfile(Path(settings["hostfile"])), settings["hostfile"]))


def _infer_launcher(settings: Settings) -> str:
    def is_asked(*names: str) -> bool:
        return any(settings.origin(name) not in (None, "saved") for name in names)

    if "node_rank" in settings:
        return "local"
    if is_asked("hostfile") or ("hostfile" in settings and not is_asked(*_FOR_SBATCH)):
        return "ssh"
    if "SLURM_JOB_ID" in os.environ:
        is_on_its_only_node = "SLURMD_NODENAME" in os.environ and len(_allocated_hosts()) == 1
        return "local" if is_on_its_only_node and settings["nodes"] == 1 else "slurm"
    return "slurm" if any(settings[name] for name in _FOR_SBATCH) else "local"


def _allocated_hosts() -> list[Host]:
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise Refusal("gptlaunch is running once per srun task. Start it without srun, or give each its --node-rank.")
    listed = os.environ.get("SLURM_JOB_NODELIST", os.environ.get("SLURM_NODELIST", ""))
    try:
        return [Host(name) for name in expand_node_list(listed)]
    except ValueError as fault:
        raise Refusal(f"SLURM_JOB_NODELIST={brief(listed)} cannot be used: {fault}.") from None


def _take(settings: Settings, hosts: list[Host], source: str) -> tuple[Host, ...]:
    # A saved job's number of nodes suited its own hosts.
    if settings.origin("nodes") == "saved" and settings.origin("hostfile") not in (None, "saved"):
        del settings.values["nodes"]
    settings.defaults["nodes"] = len(hosts)
    if settings["nodes"] > len(hosts):
        message = f"--nodes is {settings['nodes']}, and {source} has {len(hosts)} host{'s' * (len(hosts) > 1)}."
        raise Refusal(Problem(message, ({"nodes": len(hosts)},)))
    hosts = hosts[: settings["nodes"]]
    if counted := [(host.slots, host.name) for host in hosts if host.slots]:
        (fewest, name), most = min(counted), max(counted)[0]
        settings.defaults["gpus"] = most
        if settings["gpus"] > fewest:
            message = f"Every node runs {settings['gpus']} ranks, and {source} gives {name} {fewest} slots."
            raise Refusal(Problem(message, ({"gpus": fewest},)))
    return tuple(hosts)


def check_placement(job: Job, placement: Placement, settings: Settings) -> Iterator[Problem]:
    if job.node_rank is not None and job.node_rank >= job.nodes:
        message = f"--node-rank {job.node_rank} counts from 0, and --nodes is {job.nodes}."
        yield Problem(message, ({"nodes": job.node_rank + 1},), reads=("nodes",))
    if placement.mode == "part" and (missing := [n for n in ("master_addr", "out", "port") if n not in settings]):
        yield Problem(
            f"With --node-rank, every node needs the same {', '.join(map(flag, missing))}.", reads=(*missing,)
        )
    limit = slurm_seconds(job.time) if job.time else 0
    if placement.mode == "sbatch" and job.requeues and 0 < limit < job.grace + _SLURM_SLACK_S:
        minutes = -int(-(job.grace + 2 * _SLURM_SLACK_S) // 60)
        yield Problem(
            f"--time {job.time} is too short: the job saves up to {job.grace + _SLURM_SLACK_S:g} s before it.",
            ({"time": minutes}, *[{"grace": limit - _SLURM_SLACK_S}] * (limit > _SLURM_SLACK_S)),
        )


def lacks_hosts(job: Job, placement: Placement) -> Iterator[Problem]:
    """Only a warning in a dry run."""
    if (placement.mode == "local" and job.nodes > 1) or (placement.mode == "ssh" and not placement.hosts):
        others = ", --launcher slurm, or --node-rank on each node" * (placement.mode == "local")
        asked = f"--nodes {job.nodes}" if others else "--launcher ssh"
        yield Problem(f"{asked} needs hosts. Give --hostfile FILE{others}.")
    for name in job.env:
        if "=" not in name and name not in os.environ:
            yield Problem(f"--env {name} passes on that variable, and it is not set here. Export it first.")


def advise_on_placement(job: Job, placement: Placement, settings: Settings) -> Iterator[str]:
    unused = [flag(name) for name in _FOR_SBATCH if settings[name] and settings.origin(name) != "saved"]
    if unused and placement.mode != "sbatch":
        yield f"{', '.join(unused)} take effect only when a job is submitted to Slurm, and this one is not."
    if job.master_addr and job.nodes == 1:
        yield "--master-addr has no effect on one node, where the rendezvous uses loopback."
