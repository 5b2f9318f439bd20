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
from launcher.job.settings import Settings, option_name
from launcher.problems import Refusal
from launcher.remote.paths import NamedPath, Places, paths_named
from launcher.remote.sending import Shipment
from launcher.store.code.project import Project, find_project, project_at
from launcher.store.run.handle import Handle

# These carry a user's logins to the hub and to a tracker. The other forwarded variables describe this machine.
_FORWARDED = ("HF_", "WANDB_")
_MOST_CHECKED = 1000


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
    # These are a comparison's --vary and --variant.
    axes: Sequence[str] = ()
    variants: Sequence[str] = ()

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
        if self.stated["code_root"] and not os.path.isdir(self.stated["code_root"]):
            raise Refusal(f"--code-root {self.stated['code_root']} is not a folder here. Name the project to send.")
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
        values = " ".join([*(axis.partition("=")[2] for axis in self.axes), *self.variants])
        varied = [word for word in re.findall(r"""[^\s=,'"]+""", values) if os.path.exists(os.path.expanduser(word))]
        named += [NamedPath("A variant's", word, is_checked_there=False, is_doubtful=True) for word in varied]
        if self.stated["requirements"] and os.path.isfile(self.stated["requirements"]):
            from launcher.hosts.environments import read_environment

            read = read_environment(Path(self.stated["requirements"]), Path.cwd()).read[1:]
            named += [NamedPath("--requirements reads", os.path.relpath(path), is_doubtful=True) for path in read]
        return named

    @cached_property
    def shipment(self) -> Shipment | None:
        """Return the files to send, or None if a run is continued whose project is gone from this machine."""
        if self.handle and not os.path.isdir(self.project.root):
            return None
        job = self.stated.as_job().changed(workdir=os.getcwd())
        is_whole = self._may_run_code and not self.project.is_loose
        return Shipment(self.project, job, None if is_whole else [_resolved_folder(path.here) for path in self.named])

    @property
    def _may_run_code(self) -> bool:
        if any(self._scripted) or self.stated["requirements"] or (self._earlier and self._earlier.is_whole):
            return True
        # Settings that are not read here may name a script.
        files = (path.here for path in self.files if path.label in ("--job", "--preset"))
        is_unread = any(not (os.path.isfile(file) or Handle.around(file)) for file in files)
        return is_unread or any(re.search(r"--job[ =]|\.toml\b", variant) for variant in self.variants)

    def refuse_unclear_paths(self) -> None:
        """Refuse a path from the home folder that could mean a file that is sent, or the host's own of that name."""
        for path in self.named:
            if not (path.text.startswith("~/") and self.shipment and self.shipment.has_any_of(path.here)):
                continue
            sent_to = os.path.join(self.folder, os.path.relpath(path.here, self.project.root))
            if os.path.normpath(sent_to) != os.path.normpath(path.text[2:]):
                raise Refusal(
                    f"{path.label} {path.text} is in the project here, and is another place on {self.host}. Write "
                    f"{os.path.relpath(path.here)} for the project's, or the absolute path of the host's."
                )

    @property
    def is_task(self) -> bool:
        return self.words[0] in ("prepare", "eval", "export")

    @property
    def _scripted(self) -> list[bool]:
        """Return for each listed variant, or for the one job, whether it names a script."""
        varied = {option_name(axis.partition("=")[0]) for axis in self.axes}
        for_all = bool(self.stated["script"]) or "script" in varied
        return [for_all or bool(re.search(r"--script[ =]", variant)) for variant in self.variants or [""]]

    @cached_property
    def _earlier(self) -> Handle | None:
        """Return the run whose settings the command takes over. Only the host has them."""
        repeated = (Handle.around(path.here) for path in self.files if path.label == "--job")
        return self.handle or next(filter(None, repeated), None)

    @property
    def needs_frameworks(self) -> bool:
        """Return whether ranks are going to run in gptlaunch's own environment."""
        if self.is_task:
            return self.has_ranks and not self.stated["image"]
        if all(self._scripted) or any(self.stated[name] for name in ("python", "requirements", "image")):
            return False
        return self._earlier.needs_frameworks if self._earlier else self.has_ranks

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
        return Places(self.host, home, self.project.root, folder, self.project.is_loose, sent)

    def staying(self) -> Iterator[tuple[NamedPath, dict[str, str]]]:
        """Yield each named path that does not travel whole. What stays is given by its text, with the reason."""
        for path in self.named:
            if not self.shipment or Handle.around(path.here):
                continue
            here, reasons = _resolved_folder(path.here), {}
            for file in self.shipment.misses(here)[:_MOST_CHECKED]:
                reasons[path.text if file == here else os.path.relpath(file)] = self.shipment.describe_absence(file)
            if path.is_from_file and path.text.startswith("/") and not reasons and os.path.exists(here):
                reasons[path.text] = "a file names it by its absolute path"
            if reasons:
                yield path, reasons

    def checks(self, places: Places) -> Iterator[dict[str, Any]]:
        """Yield the paths to look for over there. `parts` has the files of each, with what to say if one is missing."""

        def there(path: NamedPath, text: str) -> str:
            return text if path.is_from_file else places.path(text)

        for path, reasons in self.staying():
            is_guess = not path.is_checked_there
            is_needed = not (self.stated["after"] or path.is_doubtful or (is_guess and self.stated["force"]))
            otherwise = " If the script does not read it, give --force." if is_guess and is_needed else ""
            parts = {
                there(path, text): f"{path.label} {text} is not on {self.host}. It does not travel from the machine "
                f"that you submit from, since {reason}. Copy it to {self.host}:{places.absolute(there(path, text))}, "
                f"or name its place over there.{otherwise}"
                for text, reason in reasons.items()
            }
            yield {"path": there(path, path.text), "parts": parts, "is_needed": is_needed}
        for path in self.named:
            place = there(path, path.text)
            is_known = os.path.exists(path.here) or path.is_checked_there or self.stated["after"]
            if place.startswith("/") and not (is_known or glob.has_magic(place)):
                text = f"{path.label} {path.text} is not on {self.host}, nor on the machine that you submit from."
                yield {"path": place, "parts": {place: text}, "is_needed": False}

    def handle_at(self, path: Path, home: str, places: Places) -> Handle:
        is_whole = self.shipment.is_whole if self.shipment else bool(self.handle and self.handle.is_whole)
        rest = (is_whole, self.passed_on, self.needs_frameworks)
        return Handle(path, self.host, home, places.folder, places.root, *rest)


def _resolved_folder(path: str) -> str:
    """Return the path with the working folder's links resolved, as a project's root has them."""
    with contextlib.suppress(OSError):
        typed = os.environ.get("PWD", "")
        if typed and Path(path).is_relative_to(typed) and os.path.samefile(typed, "."):
            return os.getcwd() + path.removeprefix(typed)
    return path
