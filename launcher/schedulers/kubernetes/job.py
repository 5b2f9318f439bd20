"""Queries and stops a submitted Kubernetes Job."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from launcher.job.spec import Job
from launcher.migrations import Format
from launcher.problems import Failure, Refusal
from launcher.schedulers.base.submission import QueueState, Submission
from launcher.schedulers.kubernetes import state
from launcher.schedulers.kubernetes.kubectl import Kubectl
from launcher.schedulers.kubernetes.log import copy_log, keep_log, log_arguments
from launcher.schedulers.kubernetes.state import Object
from launcher.store.bucket.note import is_view
from launcher.store.run.folder import RunFolder
from launcher.store.run.mirror import Mirror
from launcher.store.run.status import STOPPED_ON_REQUEST, is_plain_stop
from launcher.supervisor.remote.container import IMAGES_PYTHON

# The manifest sets this variable in each Pod.
NAME_VARIABLE = "GPTLAUNCH_KUBERNETES_JOB"
# The time that a Pod gets beyond --grace, to end the ranks and write the status.
ENDING_S = 30


def gptlaunch_in_pod(job: Job) -> list[str]:
    python = job.python or IMAGES_PYTHON
    if not job.store:
        return [python, "-P", "-m", "launcher"]
    from launcher.schedulers.kubernetes.luggage import POD_START

    return [python, POD_START]


class Address(NamedTuple):
    name: str
    namespace: str | None = None
    context: str | None = None
    # The uid tells the Job from an earlier one of the same name. Only the Job's own Pods record it.
    uid: str = ""

    def to_text(self) -> str:
        return json.dumps({"format": Format.KUBERNETES_NOTE.version, **self._asdict()})


class KubernetesJob(Submission):
    name = "kubernetes"
    title = "Kubernetes"
    restarts_by_itself = True

    @cached_property
    def address(self) -> Address:
        noted = json.loads(self.noted)
        return Address(**{key: noted[key] for key in Address._fields})

    @property
    def job_id(self) -> str:
        return self.address.name

    @property
    def _kubectl(self) -> Kubectl:
        return Kubectl(self.address.context, self.address.namespace)

    def surrounds(self, environment: Mapping[str, str]) -> bool:
        return environment.get(NAME_VARIABLE) == self.address.name

    def queue_state(self) -> QueueState | None:
        jobs = self._kubectl.listed("jobs", f"--field-selector=metadata.name={self.job_id}")
        if not jobs or self._is_in_copy():
            return None
        pods = self._pods(jobs[0])
        if is_view(self.folder.path) and (stuck := [*filter(state.cannot_be_ended, pods)]):
            # The store's lease keeps a Pod that is only cut off from doing any harm.
            for name in (pod["metadata"]["name"] for pod in stuck):
                self._kubectl.ask("delete", "pod", name, "--force", "--wait=false")
                self._kubectl.ask("patch", "pod", name, "--patch", state.RELEASE)
            pods = self._pods(jobs[0])
        standing = state.standing(jobs[0], pods)
        if isinstance(self.folder, Mirror) or is_view(self.folder.path):
            self._refresh(self.folder, jobs[0], pods, has_ended=standing is None)
        was_stopped = any(state.container_state(pod, "terminated").get("exitCode") == state.STOPPED for pod in pods)
        if state.condition(jobs[0], "Failed") and not was_stopped:
            self.failure = state.describe_failure(jobs[0], pods)
            if isinstance(self.folder, Mirror) and self.folder.read_status().get("state") != "failed":
                self.folder.update_status(state="failed", error=self.failure, signal=None, may_restart=False)
        if standing and standing.text == "Pending":
            return state.with_warning(standing, self._warnings(jobs[0], pods))
        return standing

    def _is_in_copy(self) -> bool:
        """Return whether the folder is a copy of a run, and so holds the note of the original's Job."""
        original = self.folder.read_job().job.out
        if isinstance(self.folder, Mirror) or is_view(self.folder.path):
            return False
        return os.path.exists(original) and not self.folder.path.samefile(original)

    def _pods(self, job: Object) -> list[Object]:
        return [
            *self._kubectl.listed("pods", f"--selector=batch.kubernetes.io/controller-uid={job['metadata']['uid']}")
        ]

    def _warnings(self, job: Object, pods: Sequence[Object]) -> list[Object]:
        waiting = [pod for pod in pods if state.phase(pod) == "Pending"]
        if not waiting and len(pods) >= job["spec"]["completions"]:
            return []
        subject = waiting[0] if waiting else job
        about = f"--field-selector=type=Warning,involvedObject.uid={subject['metadata']['uid']}"
        return [*(self._kubectl.listed_if_allowed("events", about) or [])]

    def _refresh(self, mirror: RunFolder, job: Object, pods: Sequence[Object], *, has_ended: bool) -> None:
        telling = [pod for pod in pods if state.index_of(pod) == 0]
        # When another Pod fails the Job first, Kubernetes removes the first one with its log.
        if has_ended and not any(state.container_state(pod, "terminated") for pod in telling[-1:]):
            telling += [pod for pod in pods if state.phase(pod) == "Failed"][-1:]
        for pod in telling:
            copy_log(mirror, self._kubectl, pod)
        if state.condition(job, "Complete") and isinstance(mirror, Mirror):
            mirror.update_status(state="completed", error=None, signal=None, may_restart=False)

    def cancel(self) -> None:
        """Delete the Job and its Service. A Job that is only ended would restart, and a suspended one be readmitted."""
        names = [f"job/{self.job_id}", f"service/{self.job_id}"]
        self._kubectl.do("delete", *names, "--ignore-not-found", "--cascade=foreground", "--wait=false")

    def ask_to_stop(self) -> None:
        first = self._running_pod(0)
        if not (isinstance(self.folder, Mirror) and first):
            self.cancel()
            return
        # The log is deleted with the Pod, so its last lines have to be caught as they come.
        following = self._kubectl.command(*log_arguments(self.folder, first), "--follow")
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as caught:
            with subprocess.Popen(following, stdin=subprocess.DEVNULL, stdout=caught, stderr=subprocess.DEVNULL) as log:
                try:
                    self.cancel()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        log.wait(self.folder.read_job().job.grace + ENDING_S)
                finally:
                    log.kill()
            caught.seek(0)
            keep_log(self.folder, first, caught.read(), is_whole=False)
        self.folder.update_status(may_restart=False)
        status = self.folder.read_status()
        # The Pod knows only of the signal with which Kubernetes ended it.
        if status.get("state") == "running" or is_plain_stop(status.get("error")):
            self.folder.update_status(state="interrupted", error=STOPPED_ON_REQUEST, signal=signal.SIGTERM)

    def _running_pod(self, index: int) -> Object | None:
        pods = self._kubectl.listed("pods", f"--selector=batch.kubernetes.io/job-name={self.job_id}")
        return next((pod for pod in pods if state.index_of(pod) == index and state.phase(pod) == "Running"), None)

    def run_beside(self, arguments: Sequence[str]) -> int:
        first = self._running_pod(0)
        if first is None:
            raise Refusal("Only a running Pod can read the run's folder for us, and there is none. Mount the volume.")
        inside = ["exec", first["metadata"]["name"], "--container=gptlaunch", "--"]
        inside += gptlaunch_in_pod(self.folder.read_job().job)
        code = subprocess.run(self._kubectl.command(*inside, *arguments), stdin=subprocess.DEVNULL).returncode
        if code < 0:
            raise Failure("kubectl exec was ended by a signal.")
        return code
