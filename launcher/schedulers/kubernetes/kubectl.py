"""Runs the user's own `kubectl`, pinned to one context and namespace."""

import json
import os
import subprocess
from typing import Any, NamedTuple

from launcher.problems import Failure, Refusal

NOT_INSTALLED = "kubectl is not installed here. Install it, and check that `kubectl get pods` reaches your cluster."
_ANSWER_S = 60


class Kubectl(NamedTuple):
    # Where one of these is None, kubectl makes its own choice.
    context: str | None = None
    namespace: str | None = None

    def pinned(self) -> "Kubectl":
        """Return a copy that names the current context, so that the job is found again after the user switches it."""
        answer = self.ask("config", "view", "--minify", "--output=json")
        # Inside a Pod, kubectl has no config and needs none.
        if answer.returncode:
            return self
        contexts = json.loads(answer.stdout).get("contexts")
        if not contexts:
            return self
        return Kubectl(contexts[0]["name"], self.namespace or contexts[0]["context"].get("namespace", "default"))

    def command(self, *arguments: str) -> list[str]:
        return ["kubectl", *(f"--{name}={value}" for name, value in self._asdict().items() if value), *arguments]

    def ask(self, *arguments: str, text: str = "", limit_s: float = _ANSWER_S) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                self.command(*arguments),
                input=text,
                # Preferences in a user's kuberc file can turn on prompts, and change the output.
                env=os.environ | {"KUBERC": "off"},
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=limit_s,
            )
        except FileNotFoundError:
            raise Refusal(NOT_INSTALLED) from None
        except subprocess.TimeoutExpired:
            raise Failure(f"kubectl {arguments[0]} got no answer within {limit_s:g} s.") from None

    def do(self, *arguments: str, text: str = "") -> str:
        answer = self.ask(*arguments, text=text)
        if answer.returncode:
            raise Failure(f"kubectl {arguments[0]} failed: {complaint(answer)}")
        return answer.stdout

    def listed(self, kind: str, *filters: str) -> list[dict[str, Any]]:
        """Return the objects of this kind, oldest first."""
        items = json.loads(self.do("get", kind, *filters, "--output=json"))["items"]
        return sorted(items, key=lambda item: item["metadata"]["creationTimestamp"])

    def listed_if_allowed(self, kind: str, *filters: str) -> list[dict[str, Any]] | None:
        try:
            return self.listed(kind, *filters)
        except Failure as failure:
            if "Forbidden" in str(failure):
                return None
            raise


def complaint(answer: subprocess.CompletedProcess[str]) -> str:
    # kubectl's client library logs each retry, in lines that begin like "E1225 ".
    lines = [line for line in answer.stderr.splitlines() if not (line[1:5].isdigit() and line[0] in "EWI")]
    return " ".join(" ".join(lines).split()).rstrip(".?") + "."
