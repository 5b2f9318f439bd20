"""Reads the settings that Hugging Face's Trainer really runs with."""

from typing import Any

from ..hyperparameters import Hyperparameters
from ..tensors import describe_model

_ENGINES = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "NO": "one process"}
_SCHEDULES = {"cosine_with_min_lr": "cosine", "constant_with_warmup": "constant", "warmup_stable_decay": "wsd"}


def engine_of(trainer: Any) -> dict[str, Any]:
    kind = trainer.accelerator.distributed_type.value
    if kind == "DEEPSPEED":
        stage = _deepspeed_config(trainer).get("zero_optimization", {}).get("stage", 0)
        return {"engine": "DeepSpeed", "zero": int(stage)}
    if kind == "FSDP":
        return {"engine": "FSDP"}
    return {"engine": _ENGINES.get(kind, "DDP"), "zero": 0}


def _deepspeed_config(trainer: Any) -> dict[str, Any]:
    config: dict[str, Any] = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    return config


def replicas_of(trainer: Any) -> int:
    """Return how many of the ranks have batches of their own."""
    args = trainer.args
    per_replica = trainer._train_batch_size * args.gradient_accumulation_steps
    return int(trainer.get_total_train_batch_size(args) // per_replica)


def is_replicated(trainer: Any) -> bool:
    """Return whether there are several ranks, each with all of the model and of the optimizer."""
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        return False
    return bool(engine_of(trainer)["engine"] == "DDP" and 1 < replicas_of(trainer) == trainer.args.world_size)


def trains_alone(trainer: Any) -> bool:
    """Return whether the ranks ought to be under DDP, and the model is not wrapped for that."""
    modules = trainer.model_wrapped.modules()
    return is_replicated(trainer) and all(type(module).__name__ != "DistributedDataParallel" for module in modules)


def tie_to_ranks(trainer: Any) -> str | None:
    """Return why the Trainer's checkpoints are of no use on another number of ranks, or None if they are usable."""
    engine = engine_of(trainer)
    if engine["engine"] == "DeepSpeed" and engine["zero"]:
        if replicas_of(trainer) != trainer.args.world_size:
            return "its ZeRO optimizer is also divided by tensor or sequence parallelism"
        # The base model of an adapter is not in the checkpoint anyway.
        is_frozen = not all(parameter.requires_grad for parameter in trainer.model.parameters())
        if is_frozen and not hasattr(trainer.model, "peft_config"):
            return "DeepSpeed would not restore its frozen weights there"
    options = vars(trainer.args)
    if options.get("train_sampling_strategy") == "group_by_length" or options.get("group_by_length"):
        return "grouping by length gives another order of the data there"
    if "steps_per_generation" in options:
        return "its batches of generations depend on the ranks"
    return None


def set_batch(trainer: Any) -> None:
    """Pass a changed batch in the Trainer's arguments on to whatever has already read them."""
    args = trainer.args
    trainer._train_batch_size = args.train_batch_size
    if trainer.is_deepspeed_enabled:
        batch, accum = args.per_device_train_batch_size, args.gradient_accumulation_steps
        _deepspeed_config(trainer).update(
            train_micro_batch_size_per_gpu=batch,
            gradient_accumulation_steps=accum,
            train_batch_size=batch * accum * replicas_of(trainer),
        )


def settings_of(trainer: Any, hyperparameters: Hyperparameters) -> dict[str, Any]:
    args, steps = trainer.args, trainer.state.max_steps
    given = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    settings = {
        "trainer": type(trainer).__name__,
        **engine_of(trainer),
        **describe_model(trainer.model),
        "steps": steps,
        "batch": trainer._train_batch_size,
        "accum": args.gradient_accumulation_steps,
        "global_batch": trainer.get_total_train_batch_size(args),
        # The script may have brought an optimizer of its own.
        **hyperparameters.as_settings(given),
        "clip": args.max_grad_norm,
        "seed": args.seed,
        "eval_every": trainer.state.eval_steps if args.eval_strategy == "steps" else 0,
    }
    if trainer._created_lr_scheduler:
        schedule = args.lr_scheduler_type.value
        warmup = 0 if schedule == "constant" else args.get_warmup_steps(steps)
        settings |= {"schedule": _SCHEDULES.get(schedule, schedule), "warmup_steps": warmup}
    if trainer.accelerator.mixed_precision not in (None, "no"):
        settings["precision"] = str(trainer.accelerator.mixed_precision)
    return settings
