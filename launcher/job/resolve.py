"""Turns settings into one Job: derives what nobody set, applies the rules and tries the fixes they offer."""

import math
from typing import Any, NamedTuple

from launcher.job import rules
from launcher.job.batch import settle_batch
from launcher.job.problems import Fix, Problem
from launcher.job.script_rules import advise_on_script, check_script
from launcher.job.settings import Settings
from launcher.job.spec import OPTIONS, Job
from launcher.job.support import WIDE_GRADIENTS, check_support, limits_hit


class Resolution(NamedTuple):
    job: Job
    problems: list[Problem]
    warnings: list[str]
    # Options to derive again when the saved job is launched anew.
    derived: set[str]


def resolve(settings: Settings) -> Resolution:
    job, broken, warnings = _check(settings)
    broken = [problem for problem in broken if settings.unreadable.isdisjoint(problem.reads)]
    problems = [*settings.problems, *(_with_working_fixes(problem, broken, settings) for problem in broken)]
    if not problems:
        warnings += advise_on_script(job, settings) if job.script else rules.advise(job, settings)
        if job.deepspeed_config:
            from launcher.job.deepspeed_rules import advise_on_deepspeed_keys

            warnings += advise_on_deepspeed_keys(job, settings)
    derived = {name for name, option in OPTIONS.items() if option.derived and name not in settings}
    # A saved job keeps its global batch on any layout, and its micro-batch where it can, by deriving the accumulation.
    derived = derived - {"global_batch", "batch"} | {"accum"}
    return Resolution(job, problems, [*settings.warnings, *warnings], derived)


def _check(settings: Settings) -> tuple[Job, list[Problem], list[str]]:
    job = derive(settings)
    batch = settle_batch(settings, job.dp)
    job = job.changed(batch=batch.batch, accum=batch.accum, global_batch=batch.global_batch)
    warnings = [batch.warning] if batch.warning else []
    problems = [*rules.check_layout(job), *check_script(job)]
    if job.knows_model:
        problems = [*rules.check_shape(job), *problems, *rules.check_pipeline(job)]
    if job.deepspeed_config:
        from launcher.job.deepspeed_rules import check_deepspeed_keys

        problems += check_deepspeed_keys(job)
    # Batch arithmetic needs dp, which a layout that does not add up lacks.
    if job.world_size % (job.mp * job.pp) == 0:
        problems += [batch.problem] if batch.problem else rules.check_micro_batches(job)
    if job.backend == "fsdp" and job.offload == "optimizer":
        job = job.changed(offload="all")
        warnings.append("FSDP offloads parameters together with the optimizer, so --offload all replaces optimizer.")
    job = suit_backend(job, settings)
    if "zero" not in settings and job.zero != OPTIONS["zero"].default and not limits_hit(job):
        warnings.append(f"--zero is {job.zero}, the nearest stage at which this backend runs the job.")
    # Megatron-LM brings its own engine, which the table does not describe.
    problems += check_support(job) if job.script_args != "megatron-lm" else ()
    return job, [*problems, *rules.check_training(job, settings)], warnings


def derive(settings: Settings) -> Job:
    job = Job(**{name: settings[name] for name in OPTIONS})
    decay_steps = job.decay_steps if "decay_steps" in settings else job.steps
    ratio = job.deepspeed_keys.get("scheduler", {}).get("params", {}).get("cos_min_ratio", "auto")
    derived: dict[str, Any] = {
        "shard_size": job.dp,
        "max_positions": job.seq,
        "recompute": "full" if "ckpt_layers" in settings else "none",
        "min_lr": float(f"{job.lr * (0.1 if ratio == 'auto' else ratio):.12g}"),
        "decay_steps": decay_steps,
        # A script may be silent for hours, and reports no steps.
        "hang_timeout": 0.0 if job.script else job.hang_timeout,
        "warmup_steps": math.ceil(round(job.warmup_fraction * decay_steps, 6)),
    }
    if "warmup_steps" in settings:
        derived["warmup_fraction"] = job.warmup_steps / decay_steps
    return job.changed(**{name: value for name, value in derived.items() if name not in settings})


def suit_backend(job: Job, settings: Settings, *, keeps_zero: bool = False) -> Job:
    """Lets an unset ZeRO stage and gradient type give way to what the backend allows."""
    stages = [job.zero] if keeps_zero or "zero" in settings else [s for s in (1, 0, 3) if s >= settings.least_zero]
    candidates = []
    for zero in stages:
        candidate = job.changed(zero=zero)
        # A user's config or script was tuned with DeepSpeed's own default, the type of the weights.
        is_own = job.deepspeed_config or job.script
        if "grad_dtype" not in settings and (
            is_own or any(WIDE_GRADIENTS in x.features for x in limits_hit(candidate))
        ):
            candidate = candidate.changed(grad_dtype=job.precision)
        candidates.append(candidate)
    return next((c for c in candidates if len(candidates) == 1 or not limits_hit(c)), candidates[0])


def _with_working_fixes(problem: Problem, all_problems: list[Problem], settings: Settings) -> Problem:
    """Keeps the fixes that clear the problem: those that break no other rule, if there are any."""
    already_broken = {other.rule for other in all_problems}
    clean: list[Fix] = []
    partial: list[Fix] = []
    for fix in problem.fixes:
        fixed = settings.with_fix(fix)
        broken = {other.rule for other in _check(fixed)[1]}
        if fixed.problems or problem.rule in broken:
            continue
        group = clean if broken <= already_broken else partial
        if not any(kept.items() <= fix.items() for kept in group):
            group.append(fix)
    fixes = clean or partial
    if not any("backend" in fix for fix in fixes):
        fixes += [fix for fix in partial if "backend" in fix][:1]
    return problem._replace(fixes=tuple(fixes))
