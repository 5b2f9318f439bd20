"""Checks a job's request against a Kubernetes cluster: its nodes, its claims and its Secrets."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.asking_once import once
from launcher.job.cluster_values import Volume, as_memory
from launcher.job.spec import Job
from launcher.problems import Problem, Refusal
from launcher.schedulers.base.node_request import USABLE_SHARE, NodeRequest
from launcher.schedulers.base.scheduler import ResourceRequest
from launcher.schedulers.kubernetes.kubectl import Kubectl

GPU = "nvidia.com/gpu"
_FACTORS = {
    "": 1.0,
    "m": 1e-3,
    **{letter: 1000.0**power for power, letter in enumerate("kMGTPE", 1)},
    **{f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", 1)},
}
_IF_IT_GROWS = "If the cluster adds nodes as it needs them, add --force."


def resources(job: Job) -> dict[str, str]:
    """Return the resources that each Pod requests."""
    asked = {"cpu": str(job.cpus)} if job.cpus else {}
    if job.memory:
        asked["memory"] = f"{job.memory}i"
    if job.device == "cuda":
        asked[GPU] = str(job.gpus)
    return asked | dict(entry.split("=") for entry in job.resource)


def amount(quantity: str) -> float:
    found = re.fullmatch(r"([\d.]+(?:[eE][+-]?\d+)?)([a-zA-Z]*)", quantity)
    return float(found[1]) * _FACTORS.get(found[2], 0) if found else 0


def with_request(job: Job, request: NodeRequest) -> ResourceRequest:
    warnings = request.advise_on(job.memory)
    job = job.changed(cpus=job.cpus or request.cpus)
    if not job.memory and request.memory_mib:
        job = job.changed(memory=as_memory(request.memory_mib))
    if not job.memory:
        warnings.append("How much memory the script needs is not known, so its Pods ask for none. Give --memory.")
    return ResourceRequest(job, warnings)


def with_acceptable_request(job: Job, request: NodeRequest, kubectl: Kubectl) -> ResourceRequest:
    listed = _listed(kubectl, "nodes")
    wanted = dict(entry.split("=") for entry in job.node_selector).items()
    chosen = [node for node in listed if wanted <= node["metadata"].get("labels", {}).items()]
    nodes = [node.get("status", {}).get("allocatable", {}) for node in chosen]
    suitable = [node for node in nodes if _pods_on(node, resources(job))]
    if suitable and not job.force:
        cpus = max(amount(node.get("cpu", "0")) for node in suitable)
        memory_mib = int(max(amount(node.get("memory", "0")) for node in suitable) / 2**20)
        if not job.memory and request.needed_mib and request.needed_mib > memory_mib:
            raise Refusal(
                f"{request.describe_need()}, and the largest has {memory_mib / 2**10:,.1f}. Use more --nodes or less "
                f"--offload. {_IF_IT_GROWS}"
            )
        request = request.within(int(USABLE_SHARE * cpus), memory_mib)
    job, warnings = with_request(job, request)
    problems = [*_check_references(job, kubectl), *_check_nodes(job, nodes)]
    if listed and not chosen:
        problems.append(Problem(f"No node has --node-selector {', '.join(job.node_selector)}. {_IF_IT_GROWS}"))
    if problems and not job.force:
        raise Refusal(*problems)
    return ResourceRequest(
        job, [*warnings, *(problem.message for problem in problems), *_advise_on_claims(job, kubectl)]
    )


def _listed(kubectl: Kubectl, kind: str) -> list[dict[str, Any]]:
    return once((kubectl, kind), lambda: kubectl.listed_if_allowed(kind) or [])


def _lacks(kubectl: Kubectl, kind: str, name: str) -> bool:
    return once((kubectl, kind, name), lambda: "NotFound" in kubectl.ask("get", kind, name, "--output=name").stderr)


def _pods_on(node: Mapping[str, str], asked: Mapping[str, str]) -> int:
    shares = [amount(node.get(name, "0")) // amount(each) for name, each in asked.items() if amount(each)]
    return int(min(shares, default=1))


def _check_nodes(job: Job, nodes: list[Mapping[str, str]]) -> Iterator[Problem]:
    """Yield a problem if the nodes could never hold the Pods. Current load is ignored, since a job can wait."""
    asked = resources(job)
    room = sum(_pods_on(node, asked) for node in nodes)
    if not nodes or room >= job.nodes:
        return
    wanted = ", ".join(f"{name}={each}" for name, each in asked.items())
    if room:
        yield Problem(f"The job has {job.nodes} Pods with {wanted}, and the nodes can hold {room}. {_IF_IT_GROWS}")
        return
    most = {name: max((node.get(name, "0") for node in nodes), key=amount) for name in asked}
    short = [f"{name}={_shown(name, most[name])}" for name in asked if amount(most[name]) < amount(asked[name])]
    found = f"The most that one has is {', '.join(short)}." if short else "None has all of them."
    yield Problem(f"No node can hold a Pod with {wanted}. {found} Ask for less. {_IF_IT_GROWS}")


def _shown(name: str, quantity: str) -> str:
    return f"{amount(quantity) / 2**30:,.1f}Gi" if name == "memory" else quantity


def _check_references(job: Job, kubectl: Kubectl) -> Iterator[Problem]:
    """Yield a problem for each missing namespace, claim or Secret, which a Pod would wait for forever."""
    if job.namespace and _lacks(kubectl, "namespace", job.namespace):
        yield Problem(f"The cluster has no namespace {job.namespace}. Check --namespace.")
        return
    named = [("--volume", "PersistentVolumeClaim", Volume.parse(text).claim) for text in job.volume]
    named += [("--secret", "Secret", name) for name in job.secret]
    named += [("--service-account", "ServiceAccount", job.service_account)] if job.service_account else []
    for option, kind, name in dict.fromkeys(named):
        if _lacks(kubectl, kind, name):
            where = f"the namespace {kubectl.namespace}" if kubectl.namespace else "the namespace"
            yield Problem(f"{option} names the {kind} {name}, and {where} has none. Make it, or check --namespace.")


def _advise_on_claims(job: Job, kubectl: Kubectl) -> Iterator[str]:
    if job.nodes == 1:
        return
    used = {Volume.parse(text).claim for text in job.volume}
    for claim in _listed(kubectl, "persistentvolumeclaims"):
        name, modes = claim["metadata"]["name"], claim["spec"].get("accessModes", [])
        if name in used and not any(mode.endswith("Many") for mode in modes):
            yield f"The claim {name} is {', '.join(modes)}, so Pods on other nodes cannot mount it. Use ReadWriteMany."
