"""Chooses a job's launcher, from its options and from a Slurm allocation around us."""

from collections.abc import Iterator, Mapping

from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.problems import Problem, Refusal, flag
from launcher.schedulers import all_launchers, launcher_named
from launcher.schedulers.base import Launcher, Placement
from launcher.schedulers.kubernetes import scheduler as kubernetes
from launcher.schedulers.local import Local
from launcher.schedulers.slurm import scheduler as slurm

# Options that go with one launcher only.
_OWNERS = {"hostfile": "ssh", "node_rank": "local"}


def place(settings: Settings, environment: Mapping[str, str]) -> Placement:
    """If it has problems, this machine stands in, so that the rest of the job can still be checked."""
    try:
        name = settings.values.get("launcher") or _infer(settings, environment)
        settings = settings.with_defaults(launcher=name)
        settings = _without_saved_rivals(settings, name)
        _refuse_rivals(settings, name)
        placement = launcher_named(name).place(settings, environment)
    except Refusal as refusal:
        return Placement(Local(environment), settings, tuple(refusal.problems))
    if placement.problems:
        return placement._replace(launcher=Local(environment))
    return placement._replace(settings=_without_saved_min_nodes(placement.settings, placement.launcher))


def place_or_refuse(settings: Settings, environment: Mapping[str, str]) -> Placement:
    placement = place(settings, environment)
    if placement.problems:
        raise Refusal(*placement.problems)
    return placement


def names_its_hosts(settings: Settings, environment: Mapping[str, str]) -> bool:
    """Through a hostfile or a scheduler."""
    return (settings.values.get("launcher") or _infer(settings, environment)) != "local"


def shares_files(settings: Settings, environment: Mapping[str, str]) -> bool:
    """False where the job is only submitted, to machines that may have other files than this one."""
    name = settings.values.get("launcher") or _infer(settings, environment)
    return launcher_named(name).shares_files or launcher_named(name).own_submission(environment) is not None


def _infer(settings: Settings, environment: Mapping[str, str]) -> str:
    for_sbatch = slurm.Sbatch.submission_options
    only_for_sbatch = set(for_sbatch) - set(kubernetes.Kubernetes.submission_options)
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


def _without_saved_rivals(settings: Settings, name: str) -> Settings:
    """A saved job's way of launching gives way to a new one."""
    for option, owner in _OWNERS.items():
        if owner != name and settings.origin(option) == "saved":
            settings = settings.without(option)
    for option in kubernetes.OWN_OPTIONS:
        if name != "kubernetes" and settings.origin(option) == "saved":
            settings = settings.without(option)
    return settings


def _without_saved_min_nodes(settings: Settings, launcher: Launcher) -> Settings:
    still_applies = launcher.can_lose_hosts and (settings["min_nodes"] or 0) <= settings["nodes"]
    return settings.without("min_nodes") if settings.origin("min_nodes") == "saved" and not still_applies else settings


def _refuse_rivals(settings: Settings, name: str) -> None:
    if "node_rank" in settings and settings.is_newly_set("hostfile"):
        raise Refusal("--hostfile starts every node from here, and --node-rank starts only this one. Give one of them.")
    for option, owner in _OWNERS.items():
        if owner != name and option in settings:
            raise Refusal(Problem(f"{flag(option)} does not go with --launcher {name}.", ({"launcher": owner},)))


def check_placement(job: Job, launcher: Launcher, settings: Settings) -> Iterator[Problem]:
    if job.node_rank is not None and job.node_rank >= job.nodes:
        message = f"--node-rank {job.node_rank} counts from 0, and --nodes is {job.nodes}."
        yield Problem(message, ({"nodes": job.node_rank + 1},), reads=("nodes",))
    yield from launcher.check(job, settings)


def check_launch_from_here(job: Job, launcher: Launcher) -> Iterator[Problem]:
    """Only warnings in a dry run."""
    yield from launcher.check_hosts(job)
    for name in job.env:
        if "=" not in name and not launcher.has_variable(name):
            yield Problem(f"--env {name} passes on that variable, and it is not set here. Export it first.")


def advise_on_placement(job: Job, launcher: Launcher, settings: Settings) -> Iterator[str]:
    # Queues can share an option, and it is named once.
    settled = set(launcher.submission_options)
    for other in all_launchers():
        given = [name for name in other.submission_options if settings[name] and settings.is_newly_set(name)]
        unused = [flag(name) for name in given if name not in settled]
        settled.update(given)
        if unused:
            verb = "takes" if len(unused) == 1 else "take"
            yield f"{', '.join(unused)} {verb} effect only in a job submitted to {other.title}, and this is none."
    if job.master_addr and job.nodes == 1:
        yield "--master-addr has no effect on one node, where the rendezvous uses loopback."
