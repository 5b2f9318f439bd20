"""Gives up the Pods of a node that has died, which would block their Job.

A Job with a failure policy replaces a Pod only once its kubelet has confirmed its end. With a store, a Pod that is
only cut off can do no harm, since its successor takes the lease.
"""

import contextlib
import json
import ssl
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.schedulers.kubernetes.state import RELEASE, cannot_be_ended

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_ANSWER_S = 10


def release_from_pod(environment: Mapping[str, str]) -> None:
    """Delete the Job's overdue Pods, if this Pod's service account may."""

    def ask(path: str, method: str = "GET", body: str = "") -> Any:
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}", "Content-Type": kind}
        request = urllib.request.Request(f"{pods}{path}", body.encode() or None, headers, method=method)
        trust = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )
        with opener.open(request, timeout=_ANSWER_S) as answer:
            return json.load(answer)

    with contextlib.suppress(OSError, KeyError, ValueError):
        host, port = environment["KUBERNETES_SERVICE_HOST"], environment["KUBERNETES_SERVICE_PORT"]
        server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        pods = f"{server}/api/v1/namespaces/{environment['GPTLAUNCH_NAMESPACE']}/pods"
        own = ask(f"?labelSelector=batch.kubernetes.io/controller-uid%3D{environment['GPTLAUNCH_JOB_UID']}")["items"]
        for pod in filter(cannot_be_ended, own):
            ask(f"/{pod['metadata']['name']}", "DELETE", '{"gracePeriodSeconds":0}')
            ask(f"/{pod['metadata']['name']}", "PATCH", RELEASE)
