"""Works out a job's length and schedule from its data and from the checkpoint that it continues from."""

import math
import re
from collections.abc import Iterator, Sequence

from launcher.data.dataset import Dataset
from launcher.data.lengths import samples_in_epoch
from launcher.data.locate import SYNTHETIC
from launcher.job.learning_rate import learning_rate
from launcher.job.options import LENGTHS
from launcher.job.settings import Settings, Source, Yardstick
from launcher.job.spec import Job
from launcher.preflight.inputs.data import DataInspection
from launcher.preflight.inputs.start import Start
from launcher.problems import Diagnostics, Problem, Refusal
from launcher.store.run.streams import Stream

# This stands in until the data is written. No warm-up that a user gives is longer.
_STEPS_IN_UNKNOWN_EPOCH = 10**6


def measure_length(data: DataInspection, start: Start) -> DataInspection:
    with_cooldown = _with_unseen_cooldown if start.is_unseen else _with_cooldown
    settings, dataset = _with_split(with_cooldown(data.settings, start), start), data.dataset
    yardstick = Yardstick(start.step, start.tokens)
    if start.awaited:
        yardstick = yardstick._replace(samples_in_epoch=lambda job: _STEPS_IN_UNKNOWN_EPOCH * job.global_batch)
    problems: list[Problem] = []
    if settings["epochs"] and not (settings["script"] or start.awaited or data.diagnostics.problems):
        try:
            counted = _counted(dataset, start)
        except Refusal as refusal:
            problems = refusal.problems
        else:
            use_held_out = "split" not in settings
            yardstick = yardstick._replace(
                samples_in_epoch=lambda job: samples_in_epoch(job, counted.streams(job, use_held_out, None))
            )
    return DataInspection(settings.with_yardstick(yardstick), dataset, data.diagnostics + Diagnostics(problems))


def _with_split(settings: Settings, start: Start) -> Settings:
    """Default --split to training on all of --data if there is --val-data.

    A run that gets --val-data only later keeps its split, and so its samples.
    """
    if settings["script"] or not settings["val_data"]:
        return settings
    return settings.with_defaults(split=start.resumes.job.split if start.resumes else "1,0,0")


def _counted(dataset: Dataset | None, start: Start) -> Dataset:
    if dataset is None:
        raise Refusal("--epochs needs the length of the data, which cannot be read here. Give --tokens or --steps.")
    if any(source.label == SYNTHETIC for source in dataset.sources):
        raise Refusal("--data synthetic has no end, and so no epochs. Give --tokens or --steps.")
    dataset.count_text(start.history.path if start.history else None)
    return dataset


def _with_cooldown(settings: Settings, start: Start) -> Settings:
    """Adjust the length and the end of the decay for a wsd schedule.

    A saved job normally keeps the end of its decay, but a cool-down belongs at the end of whatever length is asked for.
    """
    if settings["schedule"] != "wsd":
        return settings
    has_new_length = any(map(settings.is_newly_set, LENGTHS))
    if (
        start.resumes
        and settings.is_newly_set("cooldown_steps")
        and not has_new_length
        and _may_cool_now(settings, start)
    ):
        steps = start.step + settings["cooldown_steps"]
        settings = settings.with_source(Source("--cooldown-steps", "saved", {"steps": steps}))
        has_new_length = True
    is_recipe_new = has_new_length or settings.is_newly_set("schedule")
    follows_batch = "steps" not in settings and (settings["tokens"] or settings["epochs"])
    was_at_end = start.resumes and start.resumes.job.decay_steps == start.resumes.job.steps
    if settings.origin("decay_steps") == "saved" and (is_recipe_new or (follows_batch and was_at_end)):
        return settings.without("decay_steps")
    return settings


def _with_unseen_cooldown(settings: Settings, start: Start) -> Settings:
    """Estimate the cool-down from a checkpoint that this machine cannot see.

    The result serves only the plan: the machine that sees the checkpoint works it out again.
    """
    is_branch = settings["resume"] and not start.in_place
    if not (is_branch and settings.is_newly_set("cooldown_steps")) or any(map(settings.is_newly_set, LENGTHS)):
        return _with_cooldown(settings, start)
    step = re.search(r"/step-([0-9]+)$", settings["resume"])
    if step is None:
        raise Refusal(f"This machine cannot see how far {settings['resume']} is. Name its checkpoints/step-N folder.")
    steps = int(step[1]) + settings["cooldown_steps"]
    assumed = {"steps": steps}
    if not settings.is_newly_set("decay_steps"):
        assumed["decay_steps"] = steps
    return settings.with_source(Source("--cooldown-steps", "saved", assumed)).with_defaults(warmup_fraction=0.0)


def _may_cool_now(settings: Settings, start: Start) -> bool:
    """Return whether the cool-down may begin right at the checkpoint.

    In its own folder a run keeps its length, so that giving the same command again only continues it. The exception is
    a run that has finished at a constant rate.
    """
    assert start.resumes
    if settings["load"]:
        return False
    earlier = start.resumes.job
    return not start.in_place or (start.step == earlier.steps and earlier.schedule == "constant")


def advise_on_epochs(job: Job, start: Start, streams: Sequence[Stream]) -> Iterator[str]:
    if not job.epochs:
        return
    asked = math.ceil(job.epochs * samples_in_epoch(job, streams)) * job.seq
    if start.has_other_data(streams):
        yield (
            f"--epochs counts the whole job, with the {start.tokens:,} tokens of the earlier data. "
            f"To add {job.epochs:g} of this data, give --tokens {start.tokens + asked} in its place."
        )
    elif asked < job.global_batch * job.seq:
        yield f"--epochs {job.epochs:g} is less than one step, and is rounded up to that. Lower --global-batch."


def advise_on_schedule(job: Job, start: Start) -> Iterator[str]:
    if start.resumes is None or job.schedule == "constant":
        return
    if job.steps > job.decay_steps:
        yield (
            f"The run keeps its schedule, so the learning rate stays at {job.min_lr:g} after step {job.decay_steps}. "
            f"--decay-steps {job.steps} stretches it."
        )
    if job.schedule != "wsd":
        return
    was, would_be = learning_rate(start.resumes.job, start.step), learning_rate(job, start.step)
    if was != would_be:
        yield (
            f"At step {start.step} the learning rate was {was:.3g}, and this schedule has {would_be:.3g} there, so the "
            "rate jumps. A cool-down is smooth from a checkpoint at the steady rate."
        )
