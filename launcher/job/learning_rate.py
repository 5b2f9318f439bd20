"""The learning rate of each step."""

import math

from launcher.job.spec import Job


def learning_rate(job: Job, step: int) -> float:
    """`step` counts from 1. The warm-up reaches `lr` at its last step, and the decay `min_lr` at `decay_steps`."""
    if step <= job.warmup_steps:
        return job.lr * step / job.warmup_steps
    if job.schedule == "constant":
        return job.lr
    done = min(1.0, (step - job.warmup_steps) / max(1, job.decay_steps - job.warmup_steps))
    left = 1 - done if job.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return job.min_lr + (job.lr - job.min_lr) * left
