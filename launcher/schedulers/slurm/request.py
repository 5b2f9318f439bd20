"""Fits a job's request for CPUs and memory to the nodes and the rules of a Slurm cluster."""

import re
from collections.abc import Callable, Mapping

from launcher.asking_once import once
from launcher.job.cluster_values import ALL_MEMORY, MEMORY, as_memory, mebibytes
from launcher.job.spec import Job
from launcher.problems import Problem, Refusal
from launcher.schedulers.base.node_request import NodeRequest
from launcher.schedulers.base.scheduler import ResourceRequest
from launcher.schedulers.slurm.job import ask_slurm
from launcher.schedulers.slurm.options import options_in, value_of
from launcher.schedulers.slurm.rules import CPU_OPTIONS, MEMORY_OPTIONS

# What Slurm takes a node to have if its configuration does not say.
_UNSTATED_MIB = 1


def has_own_line(job: Job, names: tuple[str, ...]) -> bool:
    return any(option.name in names for option in options_in(job.sbatch))


def with_request(job: Job, request: NodeRequest) -> ResourceRequest:
    """Fill in the CPUs and the memory that the user has not asked for. A job on several nodes takes them whole."""
    warnings = _advise_on_memory(job, request)
    if not (job.cpus or has_own_line(job, CPU_OPTIONS) or job.nodes > 1):
        job = job.changed(cpus=request.cpus)
    if job.memory or has_own_line(job, MEMORY_OPTIONS):
        return ResourceRequest(job, warnings)
    if request.memory_mib:
        return ResourceRequest(job.changed(memory=as_memory(request.memory_mib)), warnings)
    if job.nodes > 1 and not job.cpus:
        return ResourceRequest(job.changed(memory=ALL_MEMORY), warnings)
    if job.runs_users_script:
        warnings.append("How much memory the script needs is not known, so it gets Slurm's default. Give --memory.")
    return ResourceRequest(job, warnings)


def _advise_on_memory(job: Job, request: NodeRequest) -> list[str]:
    return request.advise_on(job.memory) + request.advise_on(_memory_in_lines(job), "--mem in --sbatch")


def _memory_in_lines(job: Job) -> str | None:
    value = value_of("mem", options_in(job.sbatch)) or ""
    try:
        return str(MEMORY.parse(f"{value}M" if value.isdecimal() else value))
    except ValueError:
        return None


def with_acceptable_request(
    job: Job, request: NodeRequest, environment: Mapping[str, str], complaint_about: Callable[[Job], str | None]
) -> ResourceRequest:
    """Fill in a request that Slurm accepts. What we add on the user's behalf must never be why it rejects a job."""
    if largest := _largest_node(job, environment):
        cpus, memory_mib = largest
        if memory_mib == _UNSTATED_MIB:
            with_cpus = with_request(job, request.within(cpus, memory_mib)).job.changed(memory=job.memory)
            return ResourceRequest(with_cpus, _advise_on_memory(job, request))
        if request.needed_mib and request.needed_mib > memory_mib and not (job.force or job.memory):
            raise Refusal(
                f"{request.describe_need()}, and the partition's largest has {memory_mib / 2**10:,.1f}. Use more "
                "--nodes, less --offload or another --partition. --force submits it anyway."
            )
        request = request.within(cpus, memory_mib)
    settled = with_request(job, request)
    complaint = complaint_about(settled.job)
    modest_cpus = job.cpus or settled.job.cpus
    if settled.job.cpus and not job.cpus:
        # Where we chose the number, fall back to one CPU for each rank.
        modest_cpus = job.gpus
    modest = settled.job.changed(cpus=modest_cpus, memory=job.memory)
    if complaint is None:
        return settled
    if complaint_about(modest):
        _refuse_if_too_large(job, largest, complaint)
        return settled
    warning = f"Slurm rejects the request that follows the plan ({complaint}), so the job gets its default memory."
    warning += " Give --memory and --cpus if the site allows them."
    return ResourceRequest(modest, [*_advise_on_memory(job, request), warning])


def _refuse_if_too_large(job: Job, largest: tuple[int, int] | None, complaint: str) -> None:
    """Refuse a job whose --cpus or --memory no node has. Slurm does not say which part of a request is too large."""
    if largest is None:
        return
    cpus, memory_mib = largest
    rejected = f"Slurm would reject this job: {complaint}. The partition's largest node has"
    if job.cpus and job.cpus > cpus:
        raise Refusal(Problem(f"{rejected} {cpus} CPUs.", ({"cpus": cpus},)))
    if job.memory and job.memory != ALL_MEMORY and mebibytes(job.memory) > memory_mib:
        raise Refusal(Problem(f"{rejected} {as_memory(memory_mib)} of memory.", ({"memory": as_memory(memory_mib)},)))


def _largest_node(job: Job, environment: Mapping[str, str]) -> tuple[int, int] | None:
    """Return the CPUs and the MiB of the partition's largest node, or None if Slurm does not say."""
    options = options_in(job.sbatch)
    partitions = job.partition or value_of("partition", options) or environment.get("SBATCH_PARTITION")
    command = ["sinfo", "--noheader", "--exact", "--format=%P|%c|%m|%G"]
    if partitions:
        command.append(f"--partition={partitions}")
    if clusters := value_of("clusters", options) or environment.get("SBATCH_CLUSTERS"):
        command.append(f"--clusters={clusters}")
    try:
        listed = once(tuple(command), lambda: ask_slurm(*command)).stdout
    except Refusal:
        return None
    sizes = []
    for partition, cpus, memory_mib, gres in re.findall(r"(?m)^(.+)\|(\d+)\|(\d+)\|(.*)$", listed):
        is_chosen = partitions or partition.endswith("*")
        if is_chosen and (job.device != "cuda" or "gpu" in gres):
            sizes.append((int(memory_mib), int(cpus)))
    if not sizes:
        return None
    memory_mib, cpus = max(sizes)
    return cpus, memory_mib
