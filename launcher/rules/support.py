"""Checks a job against its backend's limits."""

from collections.abc import Iterator

from launcher.backends import BACKEND_NAMES, backend_of
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.problems import Problem, as_flags
from launcher.programs import program_of

_ZERO_STAGES_BY_PREFERENCE = (1, 0, 3)


def is_supported(job: Job) -> bool:
    return not backend_of(job).limits_hit(job)


def check_support(job: Job) -> Iterator[Problem]:
    backend = backend_of(job)
    for limit in backend.limits_hit(job):
        asked = as_flags({feature.options[0]: getattr(job, feature.options[0]) for feature in limit.features})
        fixes = [fix for feature in limit.features for fix in feature.instead(job)]
        fixes += [{"backend": other} for other in BACKEND_NAMES if other != backend.name]
        yield Problem(
            f"{backend.title} cannot run {limit.combination} ({asked}): {limit.reason}.",
            (*fixes, *limit.more_fixes),
            rule=f"support: {limit.combination}",
            reads=("backend", *(name for feature in limit.features for name in feature.options)),
        )


def with_usable_zero(job: Job, settings: Settings) -> Job:
    """Return the job with an unset ZeRO stage changed to one that the backend allows, and a gradient type to suit."""
    if "zero" in settings:
        return with_usable_grad_dtype(job, settings)
    stages = [stage for stage in _ZERO_STAGES_BY_PREFERENCE if stage >= settings.least_zero]
    candidates = [with_usable_grad_dtype(job.changed(zero=stage), settings) for stage in stages]
    return next(filter(is_supported, candidates), candidates[0])


def with_usable_grad_dtype(job: Job, settings: Settings) -> Job:
    if "grad_dtype" in settings:
        return job
    if not program_of(job).runs_on_backend:
        # This is Megatron-LM's own default.
        return job.changed(grad_dtype="fp16" if job.precision == "fp16" else "fp32")
    # A user's config or script was tuned with DeepSpeed's own default, the type of the weights.
    if job.deepspeed_config or job.script:
        return job.changed(grad_dtype=job.precision)
    return job
