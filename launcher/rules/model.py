"""Checks a model's shape. Each family has its own rules, in its spec."""

import math
from collections.abc import Iterator

from launcher.job.options import OPTIONS
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.models import options_of_other_families
from launcher.models.experts import EXPERT_OPTIONS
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
    if not job.experts:
        yield from _check_dense(job, settings)
    yield from job.model_spec.check(job.layout, job.seq)


def _was_typed(name: str, settings: Settings) -> bool:
    return settings.origin(name) in ("file", "flags") and settings[name] != OPTIONS[name].default


def _check_dense(job: Job, settings: Settings) -> Iterator[Problem]:
    """Refuse expert options on a dense model. Those of a preset, a saved job or a job file give way to --experts 0."""
    needless = {name: settings[name] for name in (*EXPERT_OPTIONS, "router_loss") if _was_typed(name, settings)}
    if settings.origin("experts") == "flags":
        needless = {name: value for name, value in needless.items() if settings.origin(name) == "flags"}
    if job.ep > 1:
        needless["ep"] = job.ep
    if needless:
        yield Problem(
            f"{as_flags(needless)} can be set only for a mixture of experts, and the model has none.",
            ({"experts": max(8, job.top_k or 1) * job.ep // math.gcd(8, job.ep)}, {"ep": 1}),
            "no experts",
            ("experts", "ep"),
        )


def advise_on_model(job: Job, settings: Settings) -> Iterator[str]:
    if job.experts and _was_typed("ffn", settings) and job.ffn != job.expert_ffn:
        yield f"--ffn has no effect: every block has experts, of --expert-ffn {job.expert_ffn}."
