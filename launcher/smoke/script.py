"""Cuts a script's job down to a few local ranks for a smoke test, and judges what the script then does."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher.compat.deepspeed.config import parse_config
from launcher.job.declaration import Trait
from launcher.job.options import options_with
from launcher.job.settings import Source
from launcher.job.sources import saved_job_source
from launcher.job.spec import Job
from launcher.preflight.check import CheckedJob
from launcher.preflight.resources.image import is_installed
from launcher.programs import program_of
from launcher.schedulers.local import Local
from launcher.smoke.verdicts import Verdict
from launcher.store.run.saved_job import RunInputs, SavedJob

HANG_S = 90.0
_MOST_REPLICAS = 2
_OF_THE_REAL_RUN = options_with(Trait.REAL_RUN)


def trial_source(full: CheckedJob, scratch: Path) -> Source:
    """Return the trial's settings as a saved job, so that config files are not read again and unset options stay so."""
    job = full.job
    document = SavedJob.of(job, full.derived, RunInputs()).document
    values = {**saved_job_source(document, "the job").values}
    for name in _OF_THE_REAL_RUN:
        values.pop(name, None)
    if job.image and not _can_enter_image(job, full.scheduler.environment):
        for name in ("image", "container", "mount", "python"):
            values.pop(name, None)
    elif job.image:
        values["container"] = job.container
    replicas = min(_MOST_REPLICAS, job.dp)
    ranks = job.layout.ranks_per_batch * replicas
    if job.ep > 1:
        values["ep"] = math.gcd(job.ep, replicas)
    has_gpus = job.device == "cuda" and len(full.machine.gpus.visible) >= ranks
    values |= {
        "launcher": "local",
        "nodes": 1,
        "gpus": ranks,
        "accum": job.accum,
        "device": "cuda" if has_gpus else "cpu",
        "env": [*(entry for entry in job.env if _suits_here(entry, has_gpus)), "GPTLAUNCH_SMOKE=1"],
        "hang_timeout": job.hang_timeout or HANG_S,
        # The trial itself finds out whether the job fits.
        "force": True,
    }
    if job.accelerate_keys and "global_batch" in job.stated_in_config:
        values["env"].append(f"ACCELERATE_DEEPSPEED_CONFIG_FILE={_config_for_fewer_ranks(job, scratch)}")
    if program_of(job).takes_whole_job:
        values["save"] = False
    return Source("the job", "saved", values)


def _can_enter_image(job: Job, environment: Mapping[str, str]) -> bool:
    return job.container in Local.runtimes and is_installed(str(job.container), environment)


def _config_for_fewer_ranks(job: Job, scratch: Path) -> Path:
    """Write a copy of the DeepSpeed config for the trial's ranks, and return its path.

    accelerate reads the user's own file, whose train_batch_size counts all of the real job's ranks.
    """
    config = parse_config(Path(str(job.deepspeed_config)))
    config["train_batch_size"] = job.batch * job.accum * min(_MOST_REPLICAS, job.dp)
    copy = scratch / "ds_config.json"
    copy.write_text(json.dumps(config))
    return copy


def _suits_here(variable: str, has_gpus: bool) -> bool:
    return "IFNAME" not in variable and (has_gpus or not variable.startswith("CUDA_VISIBLE_DEVICES"))


def untested(job: Job, trial: Job) -> Iterator[str]:
    yield "the script's later steps, and what it does after them"
    if trial.world_size < job.world_size:
        yield f"memory and speed on {job.world_size:,} ranks"
    if job.device == "cuda" and trial.device == "cpu":
        yield "GPU kernels and NCCL: the trial runs on CPU processes"
    if job.nodes > 1:
        yield "the network between nodes"
    if job.image and not trial.image:
        yield "the image: nothing here runs it, so the trial has this machine's own packages"
    if job.setup:
        yield "the commands of --setup"
    if job.tensorboard or job.wandb:
        yield "sending metrics to TensorBoard or Weights & Biases"


def judge_losses(records: list[dict[str, Any]]) -> Iterator[Verdict]:
    losses = [(record["step"], record["loss"]) for record in records if "loss" in record]
    if not losses:
        return
    if bad := [step for step, loss in losses if loss is None]:
        detail = f"it is not finite at step {bad[0]}"
    else:
        detail = f"{losses[0][1]:.4f} at step {losses[0][0]}, and {losses[-1][1]:.4f} at step {losses[-1][0]}"
    yield Verdict("the loss is finite", not bad, detail)
