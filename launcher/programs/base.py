"""Defines Program, the interface for all that differs between the trainer, scripts and probes."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from launcher.job.requirements import Requirement
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.problems import Problem

# The label of the settings that a search has chosen.
SEARCH = "the search"
USUAL_SAVE_EVERY = "1800s"


class Program(ABC):
    """Describes what runs on the ranks. That is the built-in trainer, unless `job.script` names another program."""

    # The job's shape options describe its model, so it can be checked and planned.
    knows_model: bool
    # It takes the whole job as it is: its tensor and pipeline layout, its batch and its length.
    takes_whole_job: bool
    # It is known to fill in a DeepSpeed config's "auto" values, and to bring its own optimizer.
    resolves_autos = False
    # False if it brings an engine that the backends' limits do not describe.
    runs_on_backend = True

    def defaults(self, settings: Settings) -> dict[str, Any]:
        """Return this program's values for options that no source sets."""
        return {}

    def derived(self, job: Job) -> dict[str, Any]:
        """Return the defaults that a saved job works out again at each launch."""
        return {"save_every": USUAL_SAVE_EVERY} if job.save else {}

    def options_left(self, job: Job, settings: Settings) -> dict[str, Any]:
        """Return the options that nobody set, with their stand-in values, for the job's `left_to_script`."""
        return {}

    def options_given(self, job: Job) -> dict[str, Any]:
        """Return the options that someone set, which a script may use or ignore."""
        return {}

    def options_offered(self, job: Job) -> dict[str, Any]:
        """Return those of the given options that reach the script only if it reads them."""
        return {}

    def options_out_of_reach(self, job: Job) -> list[str]:
        """Return the options that, as far as can be seen, have no way of reaching the program."""
        return []

    def demands(self, job: Job) -> dict[str, Any]:
        """Return those of the given options that a script must not contradict."""
        return self.options_given(job)

    def options_open(self, job: Job, derived: Collection[str]) -> set[str]:
        """Return the options whose values are only stand-ins, since a script has its own."""
        return set()

    def folders_saved_into(self, job: Job) -> list[str]:
        """Return the folders that a script is told to save into."""
        return []

    def settings_in_effect(self, job: Job) -> dict[str, Any]:
        """Return the settings that are certain before the program reports any, under the names that scripts report."""
        return {"steps": job.steps} if self.takes_whole_job else {}

    def options_shown(self, job: Job) -> dict[str, Any]:
        """Return the options to show in a report or a tracker."""
        return job.to_json()

    def environment(self, job: Job) -> dict[str, str]:
        return {}

    def check(self, job: Job) -> Iterator[Problem]:
        yield from ()

    def check_files(self, job: Job) -> Iterator[Problem]:
        """Yield the problems with its files. They are kept out of `check`, which runs again for every fix tried."""
        yield from ()

    def advise(self, job: Job, settings: Settings) -> Iterator[str]:
        yield from ()

    def paths_read(self, job: Job) -> list[str]:
        """Return the paths that every host must have."""
        return []

    @abstractmethod
    def requirements(self, job: Job, lowest_torch: str) -> Iterator[Requirement]:
        """Yield the packages that the ranks need. `lowest_torch` is what our engine for the job's backend needs."""

    def check_versions(self, job: Job, versions: Mapping[str, str]) -> Iterator[Problem]:
        """Yield what is wrong with the ranks' packages, beyond their being missing or too old."""
        yield from ()

    @abstractmethod
    def boot_arguments(self, job: Job, config_path: str, versions: Mapping[str, str]) -> list[str]:
        """Return what `worker/boot.py` is to run. `versions` are the ranks' packages, as far as they are known."""

    def describe(self) -> list[str]:
        """Return the program's lines in a job's summary."""
        return []
