"""Fills a job's templates: the user's where there is one, and otherwise ours. Both get the same plain values."""

from typing import Any

from launcher.job.options import NOT_FROM_USERS, OPTIONS
from launcher.job.spec import Job
from launcher.programs import program_of
from launcher.templating import fill


def fill_for(job: Job, name: str, /, **own_values: Any) -> str:
    values = {
        "job": job_values(job),
        "on_gpu": job.device == "cuda",
        "is_script": bool(job.script),
        "knows_model": program_of(job).knows_model,
        **own_values,
    }
    if not job.template_texts:
        return fill(name, **values)
    from launcher.job.sandbox import fill_in_sandbox

    return fill_in_sandbox(f"{name}.j2", job.template_texts, job.templates or "", values)


def job_values(job: Job) -> dict[str, Any]:
    options = {name: getattr(job, name) for name in OPTIONS if name not in NOT_FROM_USERS}
    options["active_parameters"] = job.model_spec.active_parameters
    return options | {"dp": job.dp, "world_size": job.world_size, "parameters": job.model_spec.parameters}
