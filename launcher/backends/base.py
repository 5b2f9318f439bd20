"""What a backend has to say about itself. The defaults are those of a ZeRO that torchrun starts."""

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
    """Settings that take the place of ones that the backend does not have."""

    changes: dict[str, Any]
    warning: str


class Backend(ABC):
    # Its value of --backend, which also names its module here and its engine.
    name: str
    title: str
    # What it imports besides torch.
    package: str | None = None
    # True if that package lives in the folder that `gptlaunch setup` fills.
    uses_side_folder = False
    # What our engine for it needs.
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
        """For the options that no source sets."""
        return {}

    def replacement(self, job: Job) -> Replacement | None:
        return None

    def check(self, job: Job) -> Iterator[Problem]:
        """What its limits cannot express."""
        yield from ()

    def advise(self, job: Job) -> Iterator[str]:
        """Warnings about what our engine does with a legal job."""
        yield from ()

    def advise_on_deepspeed_config(self, job: Job, settings: Settings) -> Iterator[str]:
        from launcher.compat.deepspeed.rules import advise_on_translation

        return advise_on_translation(job, self.title)

    def requirements(self, job: Job) -> Iterator[Requirement]:
        yield from ()

    # Files and command

    # The rendered file. Its template is `templates/CONFIG_NAME.j2`.
    config_name: str
    # That file's top-level keys beside the shared ones. None if the format is the framework's own, and not ours.
    config_keys: frozenset[str] | None
    starter: Starter = Torchrun()

    @abstractmethod
    def template_values(self, job: Job, *, can_build_optimizer: bool) -> dict[str, Any]:
        """`can_build_optimizer` is False if a host lacks the compilers for the framework's own Adam."""

    def finish_config(self, job: Job, text: str) -> str:
        return text

    def auto_keys(self, job: Job, config: str) -> dict[str, Any]:
        """The keys of the rendered config that a script's trainer may decide, with their values there."""
        return {}

    @abstractmethod
    def settings_in_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The options that its own keys decide, where a user has edited them."""

    def environment(self, job: Job) -> dict[str, str]:
        return {}

    # Memory and traffic

    # True if computing goes on while the updated weights are gathered.
    overlaps_weight_gather = False

    @abstractmethod
    def footprint(self, job: Job, held: Holdings) -> Footprint: ...

    def state_shards(self, job: Job) -> int:
        """Over how many ranks the optimizer's state is divided."""
        return job.shard_size if job.zero else 1

    def offloads_gradients(self, job: Job) -> bool:
        """Whether they leave the GPU with the optimizer's state."""
        return job.zero >= 2 and job.pp == 1

    def scatters_gradients(self, job: Job) -> bool:
        """Otherwise every rank gets the whole sum."""
        return job.zero >= 2

    def tied_gradient(self, job: Job) -> tuple[str, int]:
        """The type in which a pipeline's ends sum it, and into how many shards it is divided by then."""
        return job.grad_dtype, 1
