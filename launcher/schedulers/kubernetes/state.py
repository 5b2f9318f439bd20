"""Reads a Job's state, and why it waits, from what the API server says of the Job and its Pods."""

import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from launcher.schedulers.base.submission import QueueState
from launcher.store.run.mirror import MARK

Object = Mapping[str, Any]

# The Job's failure policy acts on these exit codes of a Pod, and on 1 for a failure and 2 for a refusal.
STOPPED = 3
# After these a Pod is not replaced: a failure, a refusal, a stop, and the codes for a missing command.
FINAL_CODES = (1, 2, STOPPED, 126, 127)
LOST_NODE = 75
EVICTED = 143

# The Job's finalizer keeps even a Pod that is deleted by force. This patch removes it.
RELEASE = '{"metadata":{"$deleteFromPrimitiveList/finalizers":["batch.kubernetes.io/job-tracking"]}}'
_INDEX = "batch.kubernetes.io/job-completion-index"
_ON_ITS_WAY = ("ContainerCreating", "PodInitializing")
# How long --wait waits for what will hardly fix itself, and for room on the cluster.
_STUCK_S = 600
_QUEUED_S = 86400
_OVERDUE_S = 60


def index_of(pod: Object) -> int:
    return int(pod["metadata"].get("annotations", {}).get(_INDEX, -1))


def condition(item: Object, *kinds: str, status: str = "True") -> Object | None:
    conditions = item.get("status", {}).get("conditions") or []
    return next((found for found in conditions if found["type"] in kinds and found["status"] == status), None)


def container_state(pod: Object, kind: str) -> Object:
    """Return the container's state of this `kind` (waiting, running or terminated), or {} if it is in another."""
    for status in pod.get("status", {}).get("containerStatuses") or []:
        if status["name"] == "gptlaunch":
            return dict(status.get("state", {}).get(kind) or {})
    return {}


def phase(pod: Object) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def standing(job: Object, pods: Sequence[Object]) -> QueueState | None:
    """Return the Job's state, or None once it has ended."""
    if condition(job, "Complete", "Failed"):
        return None
    if stuck := next(filter(cannot_be_ended, pods), None):
        name, node = stuck["metadata"]["name"], stuck["spec"].get("nodeName")
        commands = f"`kubectl delete pod {name} --force --wait=false` and `kubectl patch pod {name} -p '{RELEASE}'`"
        remedy = f"if it is down for good, run {commands}"
        return QueueState(f"Blocked (the node {node} does not answer; {remedy})", is_waiting=True, patience_s=_STUCK_S)
    is_final = any(map(_fails_the_job, pods))
    if is_final or job["metadata"].get("deletionTimestamp") or condition(job, "FailureTarget", "SuccessCriteriaMet"):
        return QueueState("Ending", is_waiting=False)
    started = {index_of(pod) for pod in pods if phase(pod) in ("Running", "Succeeded")}
    if len(started) >= job["spec"]["completions"]:
        return QueueState("Running", is_waiting=False)
    if job["spec"].get("suspend"):
        return QueueState("Suspended (its queue has not admitted it)", is_waiting=True, patience_s=_QUEUED_S)
    if reasons := list(_reasons([pod for pod in pods if phase(pod) == "Pending"])):
        return min(reasons, key=lambda reason: reason.patience_s or _QUEUED_S)
    has_run = any(phase(pod) == "Failed" for pod in pods) or job.get("status", {}).get("failed")
    return QueueState("Restarting" if has_run else "Pending", is_waiting=True, patience_s=_QUEUED_S)


def _fails_the_job(pod: Object) -> bool:
    """Return whether the Pod fails the Job under the failure policy, which the controller takes a moment to apply."""
    code = container_state(pod, "terminated").get("exitCode")
    return code in FINAL_CODES and not condition(pod, "DisruptionTarget")


def cannot_be_ended(pod: Object) -> bool:
    """Return whether the Pod's deletion is overdue.

    That blocks the Job, which replaces no Pod until the kubelet has confirmed its end, or its Node is deleted.
    """
    deadline = pod["metadata"].get("deletionTimestamp")
    if not deadline or phase(pod) not in ("Pending", "Running"):
        return False
    return time.time() - datetime.fromisoformat(deadline).timestamp() > _OVERDUE_S


def _reasons(pending: Sequence[Object]) -> Iterator[QueueState]:
    for pod in pending:
        waiting = container_state(pod, "waiting")
        if unscheduled := condition(pod, "PodScheduled", status="False"):
            yield _pending(unscheduled, _QUEUED_S)
        elif waiting.get("reason", _ON_ITS_WAY[0]) not in _ON_ITS_WAY:
            yield _pending(waiting, _STUCK_S)


def with_warning(state: QueueState, warnings: Sequence[Object]) -> QueueState:
    """Return the state with the reason that the warning events give, if any.

    Only events tell of a Pod that a quota keeps from being created, or whose volume cannot be mounted.
    """
    telling = [
        event for event in warnings if event.get("reason") in ("FailedCreate", "FailedMount", "FailedAttachVolume")
    ]
    if not telling:
        return state
    return _pending(telling[-1], _QUEUED_S if "exceeded quota" in telling[-1].get("message", "") else _STUCK_S)


def _pending(cause: Object, patience_s: float) -> QueueState:
    why = ": ".join(filter(None, (cause.get("reason"), " ".join(cause.get("message", "").split()))))
    return QueueState(f"Pending ({why})", is_waiting=True, patience_s=patience_s)


def describe_failure(job: Object, pods: Sequence[Object]) -> str:
    """Return why a Job has failed, for when its Pods could not report that themselves."""
    failed = condition(job, "Failed") or {}
    text = f"Kubernetes ended the job: {failed.get('message') or failed.get('reason')}."
    for pod in reversed(pods):
        ending = container_state(pod, "terminated")
        if ending.get("exitCode", 0) in (0, EVICTED, LOST_NODE):
            continue
        text += f" {pod['metadata']['name']} exited with code {ending['exitCode']} ({ending.get('reason', 'Error')})."
        last_words = "\n".join([line for line in ending.get("message", "").splitlines() if MARK not in line][-3:])
        if ending.get("reason") == "OOMKilled":
            text += " Give it more --memory."
        elif "No module named" in last_words or ending["exitCode"] == 127:
            text += " The image must hold gptlaunch, in python3 or in the interpreter that --python names."
        return f"{text}\n{last_words}".rstrip()
    return text
