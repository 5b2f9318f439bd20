"""Chooses a job's scheduler, from its options and from a Slurm allocation around us."""

import os
from collections.abc import Iterator, Mapping

from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.problems import Problem, Refusal, flag
from launcher.schedulers import all_queues, kubernetes, scheduler_named
from launcher.schedulers.base.remote import RemoteQueue
from launcher.schedulers.base.scheduler import Placement, Queue, Scheduler
from launcher.schedulers.local import Local
from launcher.schedulers.slurm import scheduler as slurm

# These options go with only one value of --launcher.
_OWNERS = {"hostfile": "ssh", "node_rank": "local"}


def place(settings: Settings, environment: Mapping[str, str]) -> Placement:
    """Choose the scheduler. If that fails, this machine stands in, so that the rest of the job can be checked."""
    try:
        name = _scheduler_name(settings, environment)
        if settings["launcher"] != name and _is_saved_with_store(settings):
            settings = settings.without("launcher")
        settings = settings.with_defaults(launcher=name)
        settings = _without_saved_rivals(settings, name)
        _refuse_rivals(settings, name)
        placement = scheduler_named(name).place(settings, environment)
    except Refusal as refusal:
        return Placement(Local(environment), settings, tuple(refusal.problems))
    if placement.problems:
        return placement._replace(scheduler=Local(environment))
    return placement._replace(settings=_without_saved_min_nodes(placement.settings, placement.scheduler))


def place_or_refuse(settings: Settings, environment: Mapping[str, str]) -> Placement:
    placement = place(settings, environment)
    if placement.problems:
        raise Refusal(*placement.problems)
    return placement


def names_its_hosts(settings: Settings, environment: Mapping[str, str]) -> bool:
    """Return whether a hostfile or a queue gives the job its hosts."""
    return _scheduler_name(settings, environment) != "local"


def is_for_queue(settings: Settings) -> bool:
    return isinstance(place(settings, os.environ).scheduler, Queue)


def shares_files(settings: Settings, environment: Mapping[str, str]) -> bool:
    """Return whether the ranks see this machine's files. They may not if the job is submitted to a remote queue."""
    kind = scheduler_named(_scheduler_name(settings, environment))
    return not issubclass(kind, RemoteQueue) or kind.own_submission(environment) is not None


def _scheduler_name(settings: Settings, environment: Mapping[str, str]) -> str:
    for_sbatch = slurm.Sbatch.submission_options
    only_for_sbatch = set(for_sbatch) - set(kubernetes.SUBMISSION_OPTIONS)
    choosers = (*_OWNERS, *only_for_sbatch, *kubernetes.OWN_OPTIONS)
    if "launcher" in settings and not (_is_saved_with_store(settings) and any(map(settings.is_newly_set, choosers))):
        return str(settings["launcher"])
    if "node_rank" in settings:
        return "local"
    if settings.is_newly_set("hostfile"):
        return "ssh"
    if any(settings[name] and settings.is_newly_set(name) for name in kubernetes.OWN_OPTIONS):
        return "kubernetes"
    if settings.unreadable.intersection(kubernetes.OWN_OPTIONS):
        return "kubernetes"
    if settings["volume"] and not any(map(settings.is_newly_set, only_for_sbatch)):
        return "kubernetes"
    if "hostfile" in settings and not any(map(settings.is_newly_set, for_sbatch)):
        return "ssh"
    if slurm.is_in_allocation(environment):
        needs_srun = settings["srun"] or settings["image"] or settings["nodes"] > 1
        if slurm.is_on_only_allocated_node(environment) and not needs_srun:
            return "local"
        return "slurm"
    if any(settings[name] for name in for_sbatch):
        return "slurm"
    return "local"


def _is_saved_with_store(settings: Settings) -> bool:
    """Return whether --launcher is only that of a run which may be resumed on quite another cluster."""
    return bool(settings["store"]) and settings.origin("launcher") == "saved"


def _without_saved_rivals(settings: Settings, name: str) -> Settings:
    """Drop a saved job's options that belong to another scheduler than the chosen one."""
    for option, owner in _OWNERS.items():
        if owner != name and settings.origin(option) == "saved":
            settings = settings.without(option)
    for option in kubernetes.OWN_OPTIONS:
        if name != "kubernetes" and settings.origin(option) == "saved":
            settings = settings.without(option)
    return settings


def _without_saved_min_nodes(settings: Settings, scheduler: Scheduler) -> Settings:
    still_applies = scheduler.can_lose_hosts and (settings["min_nodes"] or 0) <= settings["nodes"]
    if settings.origin("min_nodes") == "saved" and not still_applies:
        return settings.without("min_nodes")
    return settings


def _refuse_rivals(settings: Settings, name: str) -> None:
    if "node_rank" in settings and settings.is_newly_set("hostfile"):
        raise Refusal("--hostfile starts every node from here, and --node-rank starts only this one. Give one of them.")
    for option, owner in _OWNERS.items():
        if owner != name and option in settings:
            raise Refusal(Problem(f"{flag(option)} does not go with --launcher {name}.", ({"launcher": owner},)))


def check_placement(job: Job, scheduler: Scheduler, settings: Settings) -> Iterator[Problem]:
    if job.node_rank is not None and job.node_rank >= job.nodes:
        message = f"--node-rank {job.node_rank} counts from 0, and --nodes is {job.nodes}."
        yield Problem(message, ({"nodes": job.node_rank + 1},), reads=("nodes",))
    yield from scheduler.check(job, settings)


def advise_on_placement(job: Job, scheduler: Scheduler, settings: Settings) -> Iterator[str]:
    unused: dict[str, list[str]] = {}
    queues = all_queues()
    for name in dict.fromkeys(name for queue in queues for name in queue.submission_options):
        if settings[name] and settings.is_newly_set(name) and name not in scheduler.submission_options:
            takers = " or ".join(queue.title for queue in queues if name in queue.submission_options)
            unused.setdefault(takers, []).append(flag(name))
    for takers, flags in unused.items():
        verb = "takes" if len(flags) == 1 else "take"
        yield f"{', '.join(flags)} {verb} effect only in a job submitted to {takers}, and this is none."
    if job.master_addr and job.nodes == 1:
        yield "--master-addr has no effect on one node, where the rendezvous uses loopback."
