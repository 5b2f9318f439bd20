"""Copies the first Pod's log into a run's mirror, and applies the status updates that it carries."""

import fcntl
import json
from pathlib import Path

from launcher.schedulers.kubernetes.kubectl import Kubectl
from launcher.schedulers.kubernetes.state import Object, phase
from launcher.store.files import write_whole
from launcher.store.locks import lock_if_possible
from launcher.store.run.folder import RunFolder
from launcher.store.run.mirror import Mirror

_COPIED_WHOLE = "whole"


def log_of(folder: RunFolder) -> Path:
    return folder.logs / "kubernetes.log"


def copy_log(mirror: RunFolder, kubectl: Kubectl, pod: Object) -> None:
    """Copy the new lines of a Pod's log. If the log cannot be read just now, the next call tries again."""
    reached = _places(mirror).get(pod["metadata"]["uid"], "")
    if reached == _COPIED_WHOLE or phase(pod) == "Pending":
        return
    answer = kubectl.ask(*log_arguments(mirror, pod))
    if answer.returncode == 0:
        keep_log(mirror, pod, answer.stdout, is_whole=phase(pod) in ("Succeeded", "Failed"))


def log_arguments(mirror: RunFolder, pod: Object) -> list[str]:
    arguments = ["logs", pod["metadata"]["name"], "--container=gptlaunch", "--timestamps"]
    if reached := _places(mirror).get(pod["metadata"]["uid"]):
        arguments.append(f"--since-time={reached}")
    return arguments


def keep_log(mirror: RunFolder, pod: Object, stamped: str, *, is_whole: bool) -> None:
    """Append the new lines of `stamped` to the mirror's log.

    Each line begins with its time. The server rounds --since-time down, so some lines have been copied before.
    """
    with log_of(mirror).open("a", encoding="utf-8") as log:
        # `status` and `--wait` may both be copying at the same time.
        lock_if_possible(log, fcntl.LOCK_EX)
        places = _places(mirror)
        before = reached = places.get(pod["metadata"]["uid"], "")
        if before == _COPIED_WHOLE:
            return
        for line in stamped.split("\n"):
            time, _, text = line.partition(" ")
            if time[:4].isdigit() and time > before:
                reached = max(reached, time)
                if not (isinstance(mirror, Mirror) and mirror.take_in(text)):
                    log.write(text + "\n")
        places[pod["metadata"]["uid"]] = _COPIED_WHOLE if is_whole else reached
        write_whole(_places_file(mirror), json.dumps(places).encode(), durably=False)


def _places_file(mirror: RunFolder) -> Path:
    return mirror.control / "copied.json"


def _places(mirror: RunFolder) -> dict[str, str]:
    file = _places_file(mirror)
    return dict(json.loads(file.read_text())) if file.exists() else {}
