"""Defines Backend, which describes a framework. The defaults are those of a ZeRO that torchrun starts."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from launcher.backends.footprint import Footprint, Holdings
from launcher.backends.limits import Limit
from launcher.backends.starters import Starter, Torchrun
from launcher.job.requirements import Requirement
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.problems import Problem


class Replacement(NamedTuple):
    """Holds settings that take the place of ones that the backend does not have."""

    changes: dict[str, Any]
    warning: str


class Backend(ABC):
    # This is the value of --backend, which also names the backend's module here and its engine.
    name: str
    title: str
    # The backend imports this package besides torch.
    package: str | None = None
    # True if that package lives in the folder that `gptlaunch setup` fills.
    uses_side_folder = False
    # Our engine for this backend needs at least this version of torch.
    lowest_torch = "2.11"

    # Rules

    limits: tuple[Limit, ...]
    # True if its 1F1B schedule cannot run with fewer micro-batches than stages.
    needs_full_pipeline = True

    def limits_hit(self, job: Job) -> list[Limit]:
        return [limit for limit in self.limits if limit.is_hit(job)]

    def accum_suits_pipeline(self, pp: int, interleave: int, accum: int) -> bool:
        if interleave > 1:
            return accum % pp == 0
        return accum >= pp or not self.needs_full_pipeline

    def defaults(self, settings: Settings) -> dict[str, Any]:
        """Return this backend's values for options that no source sets."""
        return {}

    def replacement(self, job: Job) -> Replacement | None:
        return None

    def check(self, job: Job) -> Iterator[Problem]:
        """Yield the problems that `limits` cannot express."""
        yield from ()

    def advise(self, job: Job) -> Iterator[str]:
        """Yield warnings about what our engine does with a legal job."""
        yield from ()

    def advise_on_deepspeed_config(self, job: Job, settings: Settings) -> Iterator[str]:
        from launcher.compat.deepspeed.rules import advise_on_translation

        return advise_on_translation(job, self.title)

    def requirements(self, job: Job) -> Iterator[Requirement]:
        yield from ()

    # Files and command

    # This names the rendered file. Its template is `templates/CONFIG_NAME.j2`.
    config_name: str
    # That file has these top-level keys beside the shared ones. It is None if the format is the framework's own.
    config_keys: frozenset[str] | None
    starter: Starter = Torchrun()

    @abstractmethod
    def template_values(self, job: Job, *, can_build_optimizer: bool) -> dict[str, Any]:
        """Return the values for the config's template.

        `can_build_optimizer` is False if a host lacks the compilers for the framework's own Adam.
        """

    def finish_config(self, job: Job, text: str) -> str:
        return text

    def auto_keys(self, job: Job, config: str) -> dict[str, Any]:
        """Return the keys of the rendered config that a script's trainer may decide, with their values there."""
        return {}

    @abstractmethod
    def settings_in_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that the rendered config's own keys decide, in case a user has edited them."""

    def environment(self, job: Job) -> dict[str, str]:
        return {}

    # Memory and traffic

    # True if computing goes on while the updated weights are gathered.
    overlaps_weight_gather = False

    @abstractmethod
    def footprint(self, job: Job, held: Holdings) -> Footprint: ...

    def state_shards(self, job: Job) -> int:
        """Return over how many ranks the optimizer's state is divided."""
        return job.shard_size if job.zero else 1

    def offloads_gradients(self, job: Job) -> bool:
        """Return whether the gradients leave the GPU along with the optimizer's state."""
        return job.zero >= 2 and job.pp == 1

    def scatters_gradients(self, job: Job) -> bool:
        """Return whether each rank gets only its shard of the summed gradients, and not the whole sum."""
        return job.zero >= 2

    def tied_gradient(self, job: Job) -> tuple[str, int]:
        """Return the type in which a pipeline's ends sum the tied gradient, and how many shards it has by then."""
        return job.grad_dtype, 1
