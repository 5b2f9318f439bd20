"""Implements `--launcher kubernetes` inside the Job's first Pod."""

import json
from collections.abc import Mapping

from launcher.job.settings import Settings
from launcher.problems import Failure
from launcher.schedulers.base.scheduler import Placement
from launcher.schedulers.kubernetes import SUBMISSION_OPTIONS
from launcher.schedulers.kubernetes.job import NAME_VARIABLE, Address, KubernetesJob
from launcher.schedulers.local import Local, NodeRank, ThisMachine
from launcher.store.bucket.lease import Writer
from launcher.store.files import parse_json_line
from launcher.store.objects import QUEUED_PATIENCE_S, Bucket, patiently
from launcher.store.run.folder import RunFolder

# A Pod may have to wait for room, and the first one may have a model to download.
JOIN_S = 3600
_MOST_LOSSES = 6


class OnlyPod(Local):
    title = KubernetesJob.title
    submission_options = SUBMISSION_OPTIONS
    is_in_image = True
    runtimes = ()


class FirstPod(NodeRank):
    title = KubernetesJob.title
    submission_options = SUBMISSION_OPTIONS
    is_in_image = True
    join_s = JOIN_S


def place_in_pod(settings: Settings, environment: Mapping[str, str]) -> Placement:
    scheduler: ThisMachine = OnlyPod(environment)
    if settings["nodes"] > 1:
        scheduler = FirstPod(environment)
        settings = settings.with_defaults(node_rank=0, master_addr=first_pod(environment))
    scheduler.is_first_start = not is_restart(submission_around(environment), settings["store"])
    return Placement(scheduler, settings)


def count_loss(before: bytes | None, own: KubernetesJob, step: int | None) -> bytes:
    """Count a start of the first Pod that no eviction has caused. The count begins again with each checkpoint."""
    counted = parse_json_line(before or b"") or {}
    is_same = counted.get("job") == own.noted and counted.get("step") == (step or 0)
    starts = counted["starts"] + 1 if is_same else 1
    if starts > _MOST_LOSSES + 1:
        raise Failure(
            f"The Job's Pods have been lost {starts - 1} times with no new checkpoint. If they were killed for their "
            "memory, give more --memory. `kubectl describe pods` says why they ended."
        )
    return json.dumps({"job": own.noted, "step": step or 0, "starts": starts}).encode()


def is_restart(own: KubernetesJob, store: str | None = None) -> bool:
    """Return whether an earlier Pod of the same Job has written the run."""
    if store:
        writer = patiently(lambda: Writer.newest(Bucket(store)), QUEUED_PATIENCE_S)
        return writer is not None and writer.submission == own.noted
    noted = KubernetesJob.noted_in(own.folder)
    return noted is not None and noted.noted == own.noted and own.folder.holds_run()


def first_pod(environment: Mapping[str, str]) -> str:
    """Return the first Pod's host name under the headless Service."""
    return f"{environment[NAME_VARIABLE]}-0.{environment[NAME_VARIABLE]}"


def submission_around(environment: Mapping[str, str]) -> KubernetesJob:
    address = Address(environment[NAME_VARIABLE], environment.get("GPTLAUNCH_NAMESPACE"))
    address = address._replace(uid=environment.get("GPTLAUNCH_JOB_UID", ""))
    return KubernetesJob(RunFolder(environment["GPTLAUNCH_RUN_FOLDER"]), address.to_text())
