"""Reads the rendered config back. Where it was edited, it wins over `job.json`."""

import json
from pathlib import Path
from typing import Any

from launcher.job.deepspeed_optimizer import ADAM_SETTINGS, is_plain_adam
from launcher.job.problems import Failure, nearest
from launcher.job.spec import Job

CONFIG_FORMAT = 1
_SHARED_KEYS = {
    "format",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "optimizer",
}
_OWN_KEYS = {
    "fsdp": {
        "mesh",
        "reshard_after_forward",
        "reduce_every_micro_batch",
        "mixed_precision",
        "cpu_offload",
        "loss_scale",
    },
    "colossalai": {"plugin", "plugin_args"},
}


def read_config(path: Path, job: Job) -> tuple[dict[str, Any], Job]:
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
        _check_keys(config, job)
        return config, job.changed(**_shared_settings(config, job), **_backend_settings(config, job))
    except KeyError as error:
        raise Failure(f"{path} lacks {error}, or has a value there that the trainer does not know.") from None
    except (ValueError, TypeError) as error:
        raise Failure(f"{path} cannot be used: {error}.") from None


def _check_keys(config: dict[str, Any], job: Job) -> None:
    if job.backend not in _OWN_KEYS:
        return
    if config["format"] != CONFIG_FORMAT:
        raise ValueError(f"it has format {config['format']}, and this gptlaunch reads format {CONFIG_FORMAT}")
    known = _SHARED_KEYS | _OWN_KEYS[job.backend]
    for key in config.keys() - known:
        raise ValueError(f"it has the unknown key {key!r}{nearest(key, known)}")


def _shared_settings(config: dict[str, Any], job: Job) -> dict[str, Any]:
    batch, accum = config["train_micro_batch_size_per_gpu"], config["gradient_accumulation_steps"]
    optimizer = config["optimizer"]
    if job.backend != "deepspeed" and not is_plain_adam(optimizer):
        raise ValueError("its optimizer must be AdamW or AdamW8bit, with lr, betas, eps and weight_decay")
    adam = {name: optimizer["params"].get(name, getattr(job, name)) for name in ADAM_SETTINGS}
    return {
        "batch": batch,
        "accum": accum,
        "global_batch": batch * accum * job.dp,
        "clip": config["gradient_clipping"],
        "optimizer": "adamw8bit" if optimizer["type"].lower() == "adamw8bit" else "adamw",
        "lr": adam["lr"],
        "min_lr": job.min_lr if adam["lr"] == job.lr else job.min_lr * adam["lr"] / job.lr,
        "betas": tuple(adam["betas"]),
        "eps": adam["eps"],
        "weight_decay": adam["weight_decay"],
    }


def _backend_settings(config: dict[str, Any], job: Job) -> dict[str, Any]:
    if job.backend == "deepspeed":
        enabled = [name for name in ("bf16", "fp16") if config.get(name, {}).get("enabled")]
        return {"precision": [*enabled, "fp32"][0], "zero": config["zero_optimization"]["stage"]}
    if job.backend == "fsdp":
        return {"precision": config["mixed_precision"]["param_dtype"]}
    arguments = config["plugin_args"]
    zero = 3 if config["plugin"] == "gemini" else arguments.get("stage", arguments.get("zero_stage"))
    return {"precision": arguments["precision"], "zero": zero}
