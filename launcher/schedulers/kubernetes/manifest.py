"""Renders `job.yaml`, and the name and label by which its Job is found again."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from launcher.job.cluster_values import volume_holding, volumes_of
from launcher.job.portable import PortableJob
from launcher.job.settings import Settings, Source
from launcher.job.spec import Job
from launcher.problems import Refusal
from launcher.programs.templates import fill_for
from launcher.schedulers.kubernetes import state
from launcher.schedulers.kubernetes.job import ENDING_S, gptlaunch_in_pod
from launcher.schedulers.kubernetes.luggage import POD_OUT, POD_SOURCE, Luggage, scratch_folders, source_name
from launcher.schedulers.kubernetes.request import GPU, resources

# This label is on the Job, its Service and its Pods. Its value identifies the run folder.
RUN_LABEL = "gptlaunch/run"
_GROUP_LABEL = "gptlaunch/comparison"
# Linux takes no variable of more than 128 KiB.
_MOST_CARRIED_BYTES = 120 * 1024
# Each lost node fails every Pod once. The first Pod keeps a far lower count, which begins again with each checkpoint.
_MOST_LOST_NODES = 1000
_DEAD_AFTER_S = 60
# These are common names of RDMA resources. Device plugins let each site choose its own.
_RDMA = re.compile(r"rdma|infiniband|roce|mlnx|mellanox|hostdev|(?<![a-z])(ib|efa|hca)(?![a-z])", re.IGNORECASE)


def manifest(
    job: Job, asked: PortableJob, passed_on: Mapping[str, str], apart_from: str | None, luggage: Luggage | None
) -> str:
    labels = {"app.kubernetes.io/managed-by": "gptlaunch", RUN_LABEL: _run_key(job)}
    apart = {_GROUP_LABEL: hashlib.sha256(os.fsencode(apart_from)).hexdigest()[:8]} if apart_from else {}
    scratch = []
    if luggage:
        job = job.changed(out=Settings(asked.sources)["out"] if _names_pods_folder(job, asked) else POD_OUT)
        scratch = scratch_folders(job, [job.out, *luggage.folders])
        passed_on = {**passed_on, "GPTLAUNCH_LUGGAGE": luggage.name}
        if luggage.root and job.workdir:
            passed_on["GPTLAUNCH_WORKDIR"] = job.workdir
    return fill_for(
        job,
        "kubernetes.yaml",
        name=job_name(job),
        labels=labels | apart,
        apart=apart,
        image=str(job.image).removeprefix("docker://").replace("#", "/"),
        # With env, a missing Python has another exit code than a node that cannot start a container.
        command=["env", *map(_unexpanded, gptlaunch_in_pod(job)), "pod"],
        scratch=scratch,
        source={"name": source_name(), "path": POD_SOURCE} if luggage else None,
        node_selector=dict(entry.split("=") for entry in job.node_selector),
        tolerations=_tolerations(job),
        carried=_unexpanded(_carried(job, asked, luggage.renamed if luggage else {})),
        env={name: _unexpanded(value) for name, value in passed_on.items()},
        resources=resources(job),
        locks_memory=any(_RDMA.search(name) for name in job.resource),
        claims=list(dict.fromkeys(volume.claim for volume in volumes_of(job.volume))),
        mounts=[volume._asdict() for volume in volumes_of(job.volume)],
        ending_s=round(job.grace) + ENDING_S,
        most_failures=_MOST_LOST_NODES * job.nodes,
        final_codes=list(state.FINAL_CODES),
        evicted_code=state.EVICTED,
    )


def _names_pods_folder(job: Job, asked: PortableJob) -> bool:
    """Return whether --out is meant for the Pods, and is not a run's folder on this machine."""
    out = Settings(asked.sources)["out"]
    return bool(out and (volume_holding(out, job.volume) or not os.path.exists(out)))


def _tolerations(job: Job) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    if job.device == "cuda":
        found.append({"key": GPU, "operator": "Exists", "effect": "NoSchedule"})
    for entry in job.toleration:
        taint, _, effect = entry.partition(":")
        key, _, value = taint.partition("=")
        match = {"operator": "Equal", "value": value} if value else {"operator": "Exists"}
        found.append({"key": key, **match, **({"effect": effect} if effect else {})})
    if job.store:
        # By default a Pod stays on a dead node for five minutes.
        for key in sorted(
            {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"} - {one["key"] for one in found}
        ):
            found.append({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _DEAD_AFTER_S})
    return found


def _carried(job: Job, asked: PortableJob, renamed: Mapping[str, str]) -> str:
    # The Pods were made for these values, so they must not be derived again there.
    fixed = {name: getattr(job, name) for name in ("launcher", "out", "nodes", "gpus", "device", "grace")}
    if job.store:
        fixed |= {"store": job.store, **renamed}
        if asked.needs_run:
            fixed["resume"] = "auto"
    # A lone Pod takes a free port, since it may share its host's network with others.
    if job.nodes > 1:
        fixed["port"] = job.port
    carried = asked.without((*fixed, "on", "detach")).with_source(Source("the manifest", "preset", fixed)).to_text()
    if len(carried) > _MOST_CARRIED_BYTES:
        raise Refusal(
            f"The job's settings and templates take {len(carried) // 1024} KiB, and a manifest can carry "
            f"{_MOST_CARRIED_BYTES // 1024}. Remove the templates that you have not changed."
        )
    return carried


def _run_key(job: Job) -> str:
    """Return a key that is the same for every launch into one folder, wherever its claim is mounted."""
    if job.store:
        return hashlib.sha256(job.store.encode()).hexdigest()[:8]
    volume = volume_holding(job.out, job.volume)
    assert volume
    return hashlib.sha256(os.fsencode(f"{volume.claim}:{os.path.relpath(job.out, volume.path)}")).hexdigest()[:8]


def selector(jobs: Iterable[Job]) -> str:
    return f"--selector={RUN_LABEL} in ({','.join(map(_run_key, jobs))})"


def job_name(job: Job) -> str:
    """Return the name of the Job and of its Service.

    A Service's name must begin with a letter. With a Pod's index and suffix, the name still fits 63 characters.
    """
    words = re.findall("[a-z0-9]+", (job.name or Path(job.store or job.out).name).lower())
    if not words or words[0][0].isdigit():
        words.insert(0, "run")
    return f"{'-'.join(words)[:40].rstrip('-')}-{_run_key(job)}"


def _unexpanded(text: str) -> str:
    """Escape each `$`, because the kubelet would take $(NAME) for a variable."""
    return text.replace("$", "$$")
