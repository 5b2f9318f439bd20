"""Decides which of a comparison's variants is the best, and by what figure."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from launcher.job.declaration import Trait
from launcher.job.options import OPTIONS, options_with
from launcher.job.spec import Job
from launcher.programs import program_of

_HOW_IT_RUNS = set(options_with(Trait.SAME_LEARNING))
# These keys of a DeepSpeed config change how a job is computed, and not what it learns.
_HOW_DEEPSPEED_RUNS = {
    *("zero_optimization", "bf16", "fp16", "data_types", "communication_data_type", "activation_checkpointing", "aio"),
    *("steps_per_print", "wall_clock_breakdown", "flops_profiler", "comms_logger", "tensorboard", "wandb"),
    *("compile", "timers", "torch_autocast", "checkpoint"),
}
_MEANING_OF_A_TOKEN = ("tokenizer", "token_dtype")


class Verdict(NamedTuple):
    best: str | None = None
    # The key of a row that decided it.
    by: str | None = None
    # Why no variant is the best, if that is not obvious.
    obstacle: str | None = None


def choose_best(rows: Sequence[Mapping[str, Any]], jobs: Mapping[str, Job]) -> Verdict:
    """Choose the best variant, if they can be compared. `jobs` holds the jobs of those that completed, by name."""
    done = [row for row in rows if row["name"] in jobs]
    if not done or len(rows) < 2:
        return Verdict()
    first, *others = jobs.values()
    varied = {name for name in OPTIONS for job in others if getattr(job, name) != getattr(first, name)}
    if all(_learning_keys(job) == _learning_keys(first) for job in others):
        varied.discard("deepspeed_keys")
    if others and varied <= _HOW_IT_RUNS:
        return _by(done, "tokens_per_s", sign=-1) or _by(done, "step_time_s") or Verdict()
    sources = ["val_data"]
    if not all(job.val_data for job in jobs.values()):
        sources += ["data", "split"]
    if unlike := varied.intersection((*sources, *_MEANING_OF_A_TOKEN)):
        remedy = " Give them one --val-data." if unlike.isdisjoint(_MEANING_OF_A_TOKEN) else ""
        return Verdict(obstacle=f"None is marked as the best, since their losses are on different tokens.{remedy}")
    # A variant whose last loss is not finite may still have an earlier validation.
    finite = [row for row in done if row["loss"] is not None]
    if finite and all(row["val_loss"] is not None for row in finite):
        if program_of(first).takes_whole_job and len({_samples_judged(job) for job in jobs.values()}) > 1:
            remedy = "Give them one --seq, and the same product of --eval-steps and --global-batch."
            return Verdict(obstacle=f"None is marked as the best, since their losses are on different tokens. {remedy}")
        return _by(finite, "val_loss") or Verdict()
    if varied & {"data", "global_batch", "seq"}:
        return Verdict(obstacle="None is marked as the best, since not all have a validation loss.")
    return _by(finite, "loss") or Verdict()


def _learning_keys(job: Job) -> dict[str, Any]:
    return {key: value for key, value in job.deepspeed_keys.items() if key not in _HOW_DEEPSPEED_RUNS}


def _samples_judged(job: Job) -> tuple[int, int]:
    """Return the length and the number of the samples in a validation, which always takes the first ones."""
    return job.seq, job.eval_steps * job.global_batch


def _by(rows: Sequence[Mapping[str, Any]], key: str, sign: int = 1) -> Verdict | None:
    known = [row for row in rows if row[key] is not None]
    if not known:
        return None
    return Verdict(min(known, key=lambda row: sign * row[key])["name"], key)
