"""Makes the one copy of a project that the variants of a comparison run, whenever each of them starts."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.comparison.folder import Comparison
from launcher.comparison.variants import digest
from launcher.job.hosts import name_some
from launcher.job.spec import Job
from launcher.preflight.check import CheckedJob
from launcher.runner.write_code import describe_gaps, outputs_of
from launcher.schedulers.base.remote import RemoteQueue
from launcher.store.code.copying import copy_project
from launcher.store.code.project import Project, find_project, named_files
from launcher.store.code.saved import SavedCode
from launcher.store.files import first_free


class SharedCode:
    def __init__(self, comparison: Comparison, jobs: Sequence[CheckedJob], *, takes_current: bool) -> None:
        """Copy the jobs' projects, unless the comparison has copies of them and is to keep those."""
        self._copies: dict[str, SavedCode] = {}
        self._projects: dict[tuple[str | None, ...], Project] = {}
        self.warnings: list[str] = []
        folders = comparison.document.setdefault("copies", {})
        jobs = [one for one in jobs if one.job.runs_users_script and not isinstance(one.scheduler, RemoteQueue)]
        for checked in jobs:
            if (key := self._key_of(checked.job)) in self._copies:
                continue
            code = None if takes_current or key not in folders else SavedCode.of(comparison.home / folders[key])
            if code is None:
                holder = first_free(comparison.home, ".code-")
                holder.mkdir()
                outputs = [str(comparison.path), *(path for one in jobs for path in outputs_of(one))]
                code = copy_project(checked.job.changed(out=str(holder)), outputs)
                self.warnings += describe_gaps(code, checked.job.script)
                folders[key] = holder.name
            elif code.edited:
                self.warnings.append(
                    f"{name_some(code.edited)} changed in {code.root} since the comparison's code was copied. Every "
                    "variant runs that copy. --code current would take the changes, for those that are still to run."
                )
            if outside := code.changed_outside():
                self.warnings.append(
                    f"{name_some(outside)} changed since the comparison began, and is read as it is now."
                )
            self._copies[key] = code

    def _key_of(self, job: Job) -> str:
        place = job.script, job.workdir, job.code_root
        if place not in self._projects:
            self._projects[place] = find_project(job)
        root, is_loose = self._projects[place]
        # Of a home folder, only the files that the job names are copied.
        return digest(repr([root, is_loose and named_files(job)]))

    def given_to(self, checked: CheckedJob) -> CheckedJob:
        """Return the job with the shared copy, unless it goes on with one that it has."""
        code = self._copies.get(self._key_of(checked.job)) if self._copies and not checked.start.code else None
        return replace(checked, start=checked.start._replace(code=code, shares_code=True)) if code else checked


def has_edits(comparison: Comparison) -> bool:
    copies = (SavedCode.of(comparison.home / name) for name in comparison.document.get("copies", {}).values())
    return any(code and code.edited for code in copies)
