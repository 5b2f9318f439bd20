"""Lays the keys kept from a user's DeepSpeed config over the rendered one, and resolves their "auto" values."""

import json
from typing import Any

from launcher.compat.deepspeed.optimizer import ADAM_SETTINGS, is_plain_adam
from launcher.compat.deepspeed.rules import keeps_scheduler
from launcher.job.deepspeed_grid import autotp_size
from launcher.job.spec import Job
from launcher.programs import program_of


def _auto_values(job: Job) -> dict[str, Any]:
    """Return what "auto" means to Hugging Face, by dotted path.

    Any other "auto" is left out, which gives our value or DeepSpeed's default.
    """
    decays_linearly = job.deepspeed_keys.get("scheduler", {}).get("type") == "WarmupDecayLR"
    values = {
        **{f"optimizer.params.{name}": getattr(job, name) for name in ADAM_SETTINGS},
        "scheduler.params.warmup_min_lr": job.min_lr if decays_linearly else 0,
        "scheduler.params.warmup_max_lr": job.lr,
        "scheduler.params.warmup_num_steps": max(1, job.warmup_steps),
        "scheduler.params.total_num_steps": job.decay_steps,
        "scheduler.params.cos_min_ratio": float(f"{job.min_lr / job.lr:.10g}"),
    }
    if program_of(job).knows_model:
        values["zero_optimization.reduce_bucket_size"] = job.hidden**2
        values["zero_optimization.stage3_prefetch_bucket_size"] = 9 * job.hidden**2 // 10
        values["zero_optimization.stage3_param_persistence_threshold"] = 10 * job.hidden
    return values


def _lay_over(base: dict[str, Any], keys: dict[str, Any], auto: dict[str, Any], path: str = "") -> None:
    for key, value in keys.items():
        if isinstance(value, dict):
            _lay_over(base.setdefault(key, {}), value, auto, f"{path}{key}.")
        elif value != "auto":
            base[key] = value
        elif path + key in auto:
            base[key] = auto[path + key]


def with_user_keys(job: Job, rendered: str) -> str:
    config, keys = json.loads(rendered), json.loads(json.dumps(job.deepspeed_keys))
    zero = keys.get("zero_optimization", {})
    for block in {"offload_optimizer", "offload_param"} - config["zero_optimization"].keys():
        zero.pop(block, None)
    for key in zero:
        # DeepSpeed rejects a key that is there under both of its spellings.
        config["zero_optimization"].pop(f"stage3_{key}", None)
    if job.pp > 1:
        zero.pop("overlap_comm", None)
    if not keeps_scheduler(job):
        keys.pop("scheduler", None)
    elif "cos_min_ratio" in keys["scheduler"]["params"]:
        keys["scheduler"]["params"]["cos_min_ratio"] = "auto"
    _choose_optimizer(job, config, keys)
    _lay_over(config, keys, _auto_values(job))
    parameters = config.get("optimizer", {}).get("params", {})
    if parameters.get("torch_adam"):
        # torch's Adam always does both, and takes neither.
        parameters.pop("bias_correction", None)
        parameters.pop("set_grad_none", None)
    if autotp_size(job.deepspeed_keys) > 1:
        # DeepSpeed checks it against all ranks, before AutoTP has taken some of them out of data parallelism.
        del config["train_batch_size"]
    return json.dumps(config, indent=2) + "\n"


def _choose_optimizer(job: Job, config: dict[str, Any], keys: dict[str, Any]) -> None:
    own = keys.get("optimizer")
    if job.optimizer == "adamw8bit":
        keys.pop("optimizer", None)
    elif own is None and job.script and job.offload == "none":
        # The config never had one, so the script creates its own.
        del config["optimizer"]
    elif own and not is_plain_adam(own):
        cannot_compile = job.device == "cpu" or config["optimizer"]["params"].get("torch_adam")
        takes_torchs = own["type"] in ("Adam", "AdamW") and cannot_compile
        config["optimizer"] = {"params": {"torch_adam": True} if takes_torchs else {}}
        config["zero_allow_untested_optimizer"] = True
