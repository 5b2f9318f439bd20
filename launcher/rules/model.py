"""The rules for a model's shape. Each family has its own, in its spec."""

from collections.abc import Iterator

from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.models import options_of_other_families
from launcher.problems import Problem, as_flags


def check_model(job: Job, settings: Settings) -> Iterator[Problem]:
    foreign = {name: family for name, family in options_of_other_families(job.arch).items() if name in settings}
    if foreign:
        family = next(iter(foreign.values()))
        given = as_flags({name: settings[name] for name in foreign})
        yield Problem(
            f"{given} can be set only with --arch {family}, and the model is {job.arch}.",
            ({"arch": family},),
            "family",
            ("arch",),
        )
    yield from job.model_spec.check(job.layout, job.seq)
