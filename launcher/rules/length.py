"""Works out a job's length in steps, and the schedule that follows from it."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from launcher.job.options import LENGTHS
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.problems import Fix, Problem, flag
from launcher.programs import program_of

_MOST_STEPS = 2**31 - 1
_COOLDOWN_SHARE = 0.1


def with_length(job: Job, settings: Settings) -> Job:
    """Return the job with its steps and schedule worked out. Its global batch must already be settled."""
    steps = job.steps
    if "steps" not in settings and (job.tokens or job.epochs) and program_of(job).takes_whole_job:
        steps = _steps_for(job, settings)
    decay_steps = job.decay_steps if "decay_steps" in settings else steps
    derived: dict[str, Any] = {"steps": steps, "decay_steps": decay_steps}
    if "warmup_steps" not in settings:
        derived["warmup_steps"] = math.ceil(round(job.warmup_fraction * decay_steps, 6))
    elif "warmup_fraction" not in settings:
        derived["warmup_fraction"] = job.warmup_steps / decay_steps
    knows_steps = program_of(job).takes_whole_job or "steps" in settings
    if job.schedule == "wsd" and "cooldown_steps" not in settings and knows_steps:
        after_warmup = decay_steps - derived.get("warmup_steps", job.warmup_steps)
        derived["cooldown_steps"] = max(1, min(after_warmup, math.ceil(round(_COOLDOWN_SHARE * decay_steps, 6))))
    return job.changed(**derived)


def _steps_for(job: Job, settings: Settings) -> int:
    """Return the steps that --tokens or --epochs comes to. Steps already made count with the batch that they had."""
    made, seen, samples_in_epoch = settings.yardstick
    if job.tokens:
        tokens = Fraction(job.tokens)
    elif samples_in_epoch:
        tokens = Fraction(str(job.epochs)) * samples_in_epoch(job) * job.seq
    else:
        return job.steps
    return max(1, made + math.ceil((tokens - seen) / (job.global_batch * job.seq)))


def check_length(job: Job, settings: Settings) -> Iterator[Problem]:
    given = [flag(name) for name in LENGTHS if name in settings]
    if len(given) > 1:
        yield Problem(f"{' and '.join(given)} each set the job's length. Give only one of them.")
    if job.steps > _MOST_STEPS:
        yield Problem(f"{given[0]} comes to more than {_MOST_STEPS:,} steps. Lower it, or raise --global-batch.")
    if not job.cooldown_steps:
        return
    if job.schedule != "wsd":
        message = f"--cooldown-steps belongs to another schedule than --schedule {job.schedule}."
        yield Problem(message, ({"schedule": "wsd"},), "cool-down", ("schedule",))
    elif job.last_steady_step < job.warmup_steps and "steps" not in job.left_to_script:
        fixes: list[Fix] = [{"warmup_steps": job.decay_steps // 10}]
        if "cooldown_steps" in settings:
            fixes.insert(0, {"cooldown_steps": job.decay_steps - job.warmup_steps})
        yield Problem(
            f"A warm-up of {job.warmup_steps:,} steps leaves too few of the job's {job.decay_steps:,} to cool down.",
            tuple(fixes),
            "cool-down",
            (*LENGTHS, "warmup_steps", "decay_steps", "cooldown_steps"),
        )
