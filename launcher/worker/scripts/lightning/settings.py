"""Reads the settings that Lightning's Trainer really runs with, and what its module has logged."""

import math
from typing import Any

from ..tensors import describe_model
from ..training import numbers_in

_ENGINES = {"DDPStrategy": "DDP", "FSDPStrategy": "FSDP", "SingleDeviceStrategy": "one process"}
_PRECISIONS = {"bf16": "bf16", "16": "fp16", "32": "fp32", "64": "fp64"}
_VALIDATION_LOSSES = ("val_loss", "val/loss", "valid_loss", "validation_loss")


def engine_of(trainer: Any) -> dict[str, Any]:
    strategy = type(trainer.strategy).__name__
    engine = _ENGINES.get(strategy, strategy.removesuffix("Strategy"))
    if engine == "DeepSpeed":
        return {"engine": engine, "zero": trainer.strategy.config.get("zero_optimization", {}).get("stage", 0)}
    if engine in ("DDP", "one process"):
        return {"engine": engine, "zero": 0}
    return {"engine": engine}


def batch_of(trainer: Any) -> dict[str, Any]:
    settings = {"accum": trainer.accumulate_grad_batches}
    if batch := getattr(trainer.train_dataloader, "batch_size", None):
        settings["batch"] = batch
        if type(trainer.strategy).__name__ != "ModelParallelStrategy":
            settings["global_batch"] = batch * settings["accum"] * trainer.world_size
    return settings


def settings_of(trainer: Any) -> dict[str, Any]:
    settings = {"trainer": "Lightning", **engine_of(trainer), **describe_model(trainer.lightning_module)}
    if settings["engine"] == "FSDP":
        # A rank sees only its own shards.
        del settings["parameters"], settings["trained_parameters"]
    precision = str(trainer.precision).partition("-")[0]
    settings["precision"] = _PRECISIONS.get(precision, precision)
    if 0 < (steps := trainer.estimated_stepping_batches) < math.inf:
        settings["steps"] = int(steps)
    return settings | batch_of(trainer)


def logged(trainer: Any, *, is_validation: bool) -> dict[str, float]:
    """Return the logged numbers of training or of validation.

    Lightning keeps only the last value of each name, so a validation's are told apart by name.
    """
    own = {name: value for name, value in trainer.callback_metrics.items() if name.startswith("val") == is_validation}
    numbers = numbers_in({name: value for name, value in own.items() if name not in ("loss", "step")})
    for name in _VALIDATION_LOSSES:
        if name in numbers:
            numbers["val_loss"] = numbers.pop(name)
            break
    return numbers
