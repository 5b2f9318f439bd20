"""Works out from a command with `--on` what goes to the host: files, words and variables. It contacts nobody."""

import contextlib
import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.job.cluster_values import split_destination
from launcher.job.settings import Settings
from launcher.problems import Refusal
from launcher.remote.paths import NamedPath, Places, paths_named
from launcher.remote.sending import Shipment
from launcher.store.code.project import Project, find_project, project_at
from launcher.store.run.handle import Handle

# These carry a user's logins to the hub and to a tracker. The other forwarded variables describe this machine.
_FORWARDED = ("HF_", "WANDB_")


@dataclass
class Errand:
    # These begin with the command's name.
    words: Sequence[str]
    stated: Settings
    # The command reads these besides what its settings name.
    files: Sequence[NamedPath] = ()
    # The run folder as it was typed, for a command that has one.
    out: str | None = None
    # This is the run that the command continues.
    handle: Handle | None = None
    has_ranks: bool = True

    @cached_property
    def host(self) -> str:
        host = split_destination(self.stated["on"])[0] if self.stated["on"] else self.handle and self.handle.host
        if self.handle and self.handle.host != host:
            raise Refusal(
                f"{self.handle.path} stands for a run on {self.handle.host}, and --on is {host}. Leave --on out."
            )
        return str(host)

    @cached_property
    def project(self) -> Project:
        if self.handle and not (self.stated["script"] or self.stated["code_root"]):
            return project_at(self.handle.project)
        return find_project(self.stated.as_job().changed(workdir=os.getcwd()))

    @cached_property
    def folder(self) -> str:
        """Return the project's folder over there. A relative one counts from the home folder."""
        if self.stated["on"] and (named := split_destination(self.stated["on"])[1]):
            return re.sub(r"^~(/+|$)", "./", named)
        if self.handle:
            return self.handle.folder
        name = re.sub(r"[^\w.-]", "-", os.path.basename(self.project.root), flags=re.ASCII)[:40]
        return f"gptlaunch/{name}-{hashlib.sha256(os.fsencode(self.project.root)).hexdigest()[:4]}"

    @cached_property
    def named(self) -> list[NamedPath]:
        named = [*self.files, *paths_named(self.stated)]
        if self.stated["requirements"] and os.path.isfile(self.stated["requirements"]):
            from launcher.hosts.environments import read_environment

            read = read_environment(Path(self.stated["requirements"])).read[1:]
            named += [NamedPath("--requirements reads", os.path.relpath(path)) for path in read]
        return named

    @cached_property
    def shipment(self) -> Shipment | None:
        """Return the files to send, or None if a run is continued whose project is gone from this machine."""
        if self.handle and not os.path.isdir(self.project.root):
            return None
        job = self.stated.as_job().changed(workdir=os.getcwd())
        is_whole, only = job.runs_users_script and not self.project.is_loose, []
        if self.handle and not job.script:
            is_whole, only = self.handle.only is None, self.handle.only or []
        named = [_resolved_folder(path.here) for path in self.named]
        return Shipment(self.project, job, None if is_whole else named, only)

    @property
    def needs_frameworks(self) -> bool:
        """Return whether ranks are going to run in gptlaunch's own environment."""
        if any(self.stated[name] for name in ("python", "requirements", "image", "script")):
            return False
        return self.handle.needs_frameworks if self.handle else self.has_ranks

    @cached_property
    def passed_on(self) -> tuple[str, ...]:
        from launcher.job.environment import withhold_secrets

        names = [entry for entry in withhold_secrets(self.stated.values)[0].get("env", ()) if "=" not in entry]
        return tuple(dict.fromkeys([*names, *(self.handle.variables if self.handle else ())]))

    def variables(self) -> dict[str, str]:
        return {
            name: value
            for name, value in os.environ.items()
            if name in self.passed_on or (name.startswith(_FORWARDED) and not value.startswith(("/", "~", ".")))
        }

    def places(self, home: str) -> Places:
        folder = os.path.normpath(os.path.join(home, self.folder))
        sent = self.shipment.names if self.shipment else []
        return Places(self.host, self.project.root, folder, self.project.is_loose, sent)

    def checks(self, places: Places) -> Iterator[dict[str, Any]]:
        """Yield the paths to look for over there, each with what to say if it is missing."""
        for path in self.named:
            there = path.text if path.is_from_file else places.path(path.text)
            missing = f"{path.label} {path.text} is not on {self.host}"
            if not os.path.exists(path.here):
                if there.startswith("/") and not (
                    path.is_checked_there or self.stated["after"] or glob.has_magic(there)
                ):
                    yield {
                        "path": there,
                        "text": f"{missing}, nor on the machine that you submit from.",
                        "is_needed": False,
                    }
            elif self.shipment and not Handle.around(path.here):
                reason = self.shipment.describe_absence(_resolved_folder(path.here))
                if path.is_from_file and there.startswith("/") and Path(there).is_relative_to(places.root):
                    reason = "a file names it by its absolute path"
                text = (
                    f"{missing}. It does not travel from the machine that you submit from, since {reason}. Copy it to "
                    f"{self.host}:{places.absolute(there)}, or name its place over there."
                )
                yield {"path": there, "text": text, "is_needed": not self.stated["after"]}

    def handle_at(self, path: Path, home: str, places: Places) -> Handle:
        only = self.handle.only if self.handle else None
        if self.shipment:
            only = None if self.shipment.is_whole else self.shipment.names
        return Handle(path, self.host, home, places.folder, places.root, only, self.passed_on, self.needs_frameworks)


def _resolved_folder(path: str) -> str:
    """Return the path with the working folder's links resolved, as a project's root has them."""
    with contextlib.suppress(OSError):
        typed = os.environ.get("PWD", "")
        if typed and Path(path).is_relative_to(typed) and os.path.samefile(typed, "."):
            return os.getcwd() + path.removeprefix(typed)
    return path
