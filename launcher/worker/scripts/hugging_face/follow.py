"""Follows Hugging Face's Trainer, and so TRL's trainers, through a callback."""

import functools
import importlib
import inspect
import itertools
import json
import os
import sys
from typing import Any

from ...imports import Adaptation
from ..link import Guard, Link
from .callback import TITLE, TrainerCallback
from .saved_models import follow_saves


def adaptations(link: Link) -> dict[str, Adaptation]:
    def guarded(adapt: Any, loss: str) -> Adaptation:
        def adapt_safely(module: Any) -> None:
            with Guard(link, loss)():
                adapt(module, link)

        return adapt_safely

    return {
        "transformers.trainer": guarded(_follow_trainings, f"gptlaunch cannot follow {TITLE}"),
        **dict.fromkeys(
            ("transformers.modeling_utils", "peft.peft_model"), guarded(follow_saves, "gptlaunch cannot follow saves")
        ),
        "transformers.training_args": guarded(_keep_to_cpu, f"gptlaunch cannot tell {TITLE} to use the CPU"),
        "transformers.integrations.deepspeed": guarded(_reopen_autos, f'gptlaunch cannot leave "auto" to {TITLE}'),
    }


def for_installed_version(arguments: list[str]) -> list[str]:
    """Turn a fractional --warmup_steps into --warmup_ratio under transformers 4.

    A --setup command may install that version, which the launch could not see.
    """
    from importlib.metadata import version

    for place, (flag, value) in enumerate(itertools.pairwise(arguments)):
        if flag == "--warmup_steps" and not value.isdecimal() and version("transformers").startswith("4."):
            return [*arguments[:place], "--warmup_ratio", *arguments[place + 1 :]]
    return arguments


def _keep_to_cpu(module: Any, link: Link) -> None:
    """Set `use_cpu` in a CPU job. Without it, each rank would train a model of its own, and bf16 would be refused."""
    if link.job["device"] != "cpu":
        return
    finish = module.TrainingArguments.__post_init__

    @functools.wraps(finish)
    def finish_for_cpu(arguments: Any) -> None:
        arguments.use_cpu = True
        finish(arguments)
        # On GPUs accelerate does this. Without it, a model that is loaded under ZeRO 3 is taken to have one rank.
        if getattr(arguments, "deepspeed", None) and sys.modules["torch"].distributed.is_initialized():
            importlib.import_module("deepspeed").init_distributed("gloo", verbose=False)

    module.TrainingArguments.__post_init__ = finish_for_cpu
    from torch.serialization import register_package

    # On several ranks, transformers 4 loads its optimizer onto "cpu:0", which torch does not know.
    register_package(11, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None)


def _reopen_autos(module: Any, link: Link) -> None:
    """Give the Trainer its "auto" values back. The rendered file has them resolved, for plain DeepSpeed scripts."""
    process = module.HfTrainerDeepSpeedConfig.trainer_config_process

    @functools.wraps(process)
    def reopen_and_process(holder: Any, arguments: Any, *rest: Any, **named: Any) -> Any:
        with Guard(link, f'gptlaunch cannot leave "auto" to {TITLE}')():
            if _is_the_runs_config(holder.config):
                _reopen(holder.config, arguments, link.job)
        return process(holder, arguments, *rest, **named)

    module.HfTrainerDeepSpeedConfig.trainer_config_process = reopen_and_process
    finalize = module.HfTrainerDeepSpeedConfig.trainer_config_finalize

    @functools.wraps(finalize)
    def finalize_with_warmup(holder: Any, *given: Any, **named: Any) -> None:
        finalize(holder, *given, **named)
        # DeepSpeed refuses the 0 that older Trainers fill in. It has always warmed up for at least two steps.
        if holder.get_value("scheduler.params.warmup_num_steps") == 0:
            holder.config["scheduler"]["params"]["warmup_num_steps"] = 1

    module.HfTrainerDeepSpeedConfig.trainer_config_finalize = finalize_with_warmup


def _is_the_runs_config(config: dict[str, Any]) -> bool:
    with open(os.environ["GPTLAUNCH_CONFIG"], "rb") as file:
        return bool(json.load(file) == config)


def _reopen(config: dict[str, Any], arguments: Any, job: dict[str, Any]) -> None:
    auto_keys = job["inputs"].get("auto_keys", {})
    for path, rendered in auto_keys.items():
        *blocks, key = path.split(".")
        block = functools.reduce(lambda outer, name: outer.get(name, {}), blocks, config)
        # A value that differs was edited by hand, and stays.
        if block.get(key) == rendered:
            block[key] = "auto"
    precision = "fp32"
    if arguments.bf16:
        precision = "bf16"
    elif arguments.fp16:
        precision = "fp16"
    if precision != job["precision"] and job["grad_dtype"] == job["precision"]:
        # These types only followed that of the weights, which is what DeepSpeed does without them.
        if config.get("data_types", {}).get("grad_accum_dtype") == job["precision"]:
            del config["data_types"]["grad_accum_dtype"]
        if "communication_data_type" not in job["deepspeed_keys"]:
            config.pop("communication_data_type", None)


def _follow_trainings(module: Any, link: Link) -> None:
    train = module.Trainer.train
    callback_type = type("GptlaunchCallback", (TrainerCallback, module.TrainerCallback), {})
    signature = inspect.signature(train)

    @functools.wraps(train)
    def followed_train(trainer: Any, *given: Any, **named: Any) -> Any:
        callback = None
        with Guard(link, f"gptlaunch cannot follow {TITLE}", guards_resume=True)():
            call = signature.bind(trainer, *given, **named)
            # The trials of a search for hyperparameters are no part of the run's curve.
            if call.arguments.get("trial") is None:
                callback = callback_type(trainer, link)
                call.arguments["resume_from_checkpoint"] = callback.attach(call.arguments.get("resume_from_checkpoint"))
                given, named = call.args[1:], call.kwargs
        with link.following(callback):
            return train(trainer, *given, **named)

    module.Trainer.train = followed_train
    module.Trainer._save = _without_tokens(module.Trainer._save)


def _without_tokens(save: Any) -> Any:
    """Wrap `save` to hide the Hub tokens.

    The Trainer pickles its arguments into each checkpoint and beside the final model.
    """

    @functools.wraps(save)
    def save_without_tokens(trainer: Any, *given: Any, **named: Any) -> Any:
        arguments = vars(trainer.args)
        tokens = {name: arguments[name] for name in ("hub_token", "push_to_hub_token") if name in arguments}
        arguments.update(dict.fromkeys(tokens))
        try:
            return save(trainer, *given, **named)
        finally:
            arguments.update(tokens)

    return save_without_tokens
