"""Computes the learning rate of each step."""

import math

from launcher.job.spec import Job


def learning_rate(job: Job, step: int) -> float:
    """Return the rate at `step`, which counts from 1.

    The warm-up reaches `lr` at its last step, and the decay reaches `min_lr` at `decay_steps`.
    """
    if step <= job.warmup_steps:
        return job.lr * step / job.warmup_steps
    if job.schedule == "constant":
        return job.lr
    decays_after = job.last_steady_step if job.schedule == "wsd" else job.warmup_steps
    if step <= decays_after:
        return job.lr
    done = min(1.0, (step - decays_after) / max(1, job.decay_steps - decays_after))
    left = (1 + math.cos(math.pi * done)) / 2 if job.schedule == "cosine" else 1 - done
    return job.min_lr + (job.lr - job.min_lr) * left
