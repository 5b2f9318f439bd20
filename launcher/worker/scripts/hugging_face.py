"""Follows Hugging Face's Trainer, and so TRL's trainers, through a callback."""

import functools
import inspect
import itertools
import json
import os
from typing import Any

from .imports import Adaptation
from .link import Guard, Link
from .stopping import signals
from .training import KEPT_ROUTINE_SAVES, Training, describe_model, numbers_in

_TITLE = "the Trainer"
_ENGINES = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "NO": "one process"}
_RENAMED = {"eval_loss": "val_loss"}
# The Trainer's are means since its last log, or a step ahead. Ours are each step's own.
_MEASURED_HERE = ("loss", "learning_rate", "step")
_UNWRAPPED = (
    "The Trainer has not wrapped the model for DDP, so each rank trains a model of its own. Calling evaluate() before "
    "train() causes that: use eval_on_start=True instead."
)


def adaptations(link: Link) -> dict[str, Adaptation]:
    def guarded(adapt: Any, loss: str) -> Adaptation:
        def adapt_safely(module: Any) -> None:
            with Guard(link, loss)():
                adapt(module, link)

        return adapt_safely

    return {
        "transformers.trainer": guarded(_follow_trainings, f"gptlaunch cannot follow {_TITLE}"),
        "transformers.training_args": guarded(_keep_to_cpu, f"gptlaunch cannot tell {_TITLE} to use the CPU"),
        "transformers.integrations.deepspeed": guarded(_reopen_autos, f'gptlaunch cannot leave "auto" to {_TITLE}'),
    }


def for_installed_version(arguments: list[str]) -> list[str]:
    """A --setup command may bring transformers 4, which the launch could not see. That has a flag for a share."""
    from importlib.metadata import version

    for place, (flag, value) in enumerate(itertools.pairwise(arguments)):
        if flag == "--warmup_steps" and not value.isdecimal() and version("transformers").startswith("4."):
            return [*arguments[:place], "--warmup_ratio", *arguments[place + 1 :]]
    return arguments


def _keep_to_cpu(module: Any, link: Link) -> None:
    """Without `use_cpu`, each rank of a CPU job would train a model of its own, and bf16 would be refused."""
    if link.job["device"] != "cpu":
        return
    finish = module.TrainingArguments.__post_init__

    @functools.wraps(finish)
    def finish_for_cpu(arguments: Any) -> None:
        arguments.use_cpu = True
        finish(arguments)

    module.TrainingArguments.__post_init__ = finish_for_cpu
    from torch.serialization import register_package

    # On several ranks, version 4 loads its optimizer onto "cpu:0", which torch does not know.
    register_package(11, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None)


def _reopen_autos(module: Any, link: Link) -> None:
    """The rendered file is resolved, as a plain DeepSpeed script needs it. The Trainer gets its "auto" values back."""
    process = module.HfTrainerDeepSpeedConfig.trainer_config_process

    @functools.wraps(process)
    def reopen_and_process(holder: Any, arguments: Any, *rest: Any, **named: Any) -> Any:
        with Guard(link, f'gptlaunch cannot leave "auto" to {_TITLE}')():
            if _is_the_runs_config(holder.config):
                _reopen(holder.config, arguments, link.job)
        return process(holder, arguments, *rest, **named)

    module.HfTrainerDeepSpeedConfig.trainer_config_process = reopen_and_process


def _is_the_runs_config(config: dict[str, Any]) -> bool:
    with open(os.environ["GPTLAUNCH_CONFIG"], "rb") as file:
        return bool(json.load(file) == config)


def _reopen(config: dict[str, Any], arguments: Any, job: dict[str, Any]) -> None:
    auto_keys = job["inputs"].get("auto_keys", {})
    for path, rendered in auto_keys.items():
        *blocks, key = path.split(".")
        block = functools.reduce(lambda outer, name: outer.get(name, {}), blocks, config)
        # Otherwise someone has edited it.
        if block.get(key) == rendered:
            block[key] = "auto"
    precision = "fp32"
    if arguments.bf16:
        precision = "bf16"
    elif arguments.fp16:
        precision = "fp16"
    if precision != job["precision"] and job["grad_dtype"] == job["precision"]:
        # They only followed the type of the weights, as DeepSpeed does without them.
        if config.get("data_types", {}).get("grad_accum_dtype") == job["precision"]:
            del config["data_types"]["grad_accum_dtype"]
        if "communication_data_type" not in job["deepspeed_keys"]:
            config.pop("communication_data_type", None)


def _follow_trainings(module: Any, link: Link) -> None:
    train = module.Trainer.train
    callback_type = type("GptlaunchCallback", (_Callback, module.TrainerCallback), {})
    signature = inspect.signature(train)

    @functools.wraps(train)
    def followed_train(trainer: Any, *given: Any, **named: Any) -> Any:
        callback = None
        with Guard(link, f"gptlaunch cannot follow {_TITLE}")():
            call = signature.bind(trainer, *given, **named)
            # The trials of a search for hyperparameters are no part of the run's curve.
            if call.arguments.get("trial") is None:
                callback = callback_type(trainer, link)
                if callback.training.resume_from:
                    call.arguments["resume_from_checkpoint"] = callback.training.resume_from
                    given, named = call.args[1:], call.kwargs
                callback.attach()
        try:
            return train(trainer, *given, **named)
        finally:
            if callback:
                callback.detach()

    module.Trainer.train = followed_train
    module.Trainer._save = _without_tokens(module.Trainer._save)


def _without_tokens(save: Any) -> Any:
    """The Trainer pickles its arguments into each checkpoint and beside the final model."""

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


class _Callback:
    def __init__(self, trainer: Any, link: Link) -> None:
        self._trainer, self._link = trainer, link
        self.training = Training(link, _TITLE)
        self._rate: dict[str, float] = {}
        self._token_share = 1.0
        self._own_arguments: dict[str, Any] = {}
        self._is_routine = self._has_failed_to_save = False
        self._own_folder: str | None = None
        # The trainer's own attributes that we have covered; None for one that its class had.
        self._covered: dict[str, Any] = {}

    def attach(self) -> None:
        step = self._trainer.training_step

        def measured_step(model: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
            with self.training.measuring():
                self.training.add_tokens(inputs, self._token_share)
            loss = step(model, inputs, *rest, **named)
            # No callback gets it, and the Trainer's log hides a loss that is not finite.
            with self.training.measuring():
                self.training.add_loss(loss)
            return loss

        self._cover("training_step", measured_step)
        self._cover("_save_checkpoint", functools.partial(self._save_if_possible, self._trainer._save_checkpoint))
        self._trainer.add_callback(self)
        self.training.hold_signals(signals.unclaimed())

    def _cover(self, name: str, method: Any) -> None:
        self._covered.setdefault(name, vars(self._trainer).get(name))
        setattr(self._trainer, name, method)

    def detach(self) -> None:
        with self.training.steering():
            signals.release()
            if self._own_folder and not self._link.is_trial:
                self._trainer.args.output_dir = self._own_folder
            for name, own in self._covered.items():
                delattr(self._trainer, name)
                if own:
                    setattr(self._trainer, name, own)
            if self in self._trainer.callback_handler.callbacks:
                self._trainer.remove_callback(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Only now, since the script may have resumed from its own folder.
        if aside := self.training.folder_aside:
            self._own_folder, args.output_dir = args.output_dir, aside
        if self._link.is_trial:
            args.push_to_hub = False
        with self.training.steering():
            self.training.begin(args.device, args.world_size, state.global_step)
            if self.training.resume_from and state.global_step >= state.max_steps:
                # Resumed within an epoch, the Trainer would make one step too many.
                self._cover("get_batch_samples", lambda *_, **__: ([], None))
                control.should_training_stop = True
        with self.training.measuring():
            settings = _settings(self._trainer, args, state)
            # Ranks that share a batch each count their part of it.
            self._token_share = settings["global_batch"] / (settings["batch"] * settings["accum"] * args.world_size)
            if settings["engine"] == "DDP" and self._token_share == 1 and not _is_wrapped_for_ddp(self._trainer):
                settings["engine"] = "ranks that share no gradients"
                del settings["global_batch"]
                self._link.warn(_UNWRAPPED)
            self.training.report_settings(settings)
        self._step_aside_if_failed()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        with self.training.measuring():
            self._rate = {"lr": float(self._trainer.optimizer.param_groups[0]["lr"])}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.training.steering.has_failed:
            return
        with self.training.steering():
            is_due = self.training.end_step(state.global_step, self._rate)
            # An evaluation would take the decision to save back.
            may_be_overruled = control.should_evaluate and args.save_strategy == "best"
            self._is_routine = self.training.is_routine and not (control.should_save or may_be_overruled)
            if is_due and (self._is_routine or not self.training.is_routine):
                control.should_save = True
                # Weights alone are not enough to go on from.
                self._borrow(args, save_only_model=False)
            if self.training.stop_signal and may_be_overruled:
                control.should_evaluate = False
        self._step_aside_if_failed()

    def _borrow(self, args: Any, **values: Any) -> None:
        """Change the Trainer's arguments until it has saved."""
        for name, value in values.items():
            self._own_arguments.setdefault(name, getattr(args, name))
            setattr(args, name, value)

    def _save_if_possible(self, save: Any, *given: Any, **named: Any) -> None:
        """A save that nobody asked for must not end a training whose state cannot be saved."""
        is_routine, self._is_routine = self._is_routine, False
        if not is_routine:
            save(*given, **named)
            return
        # Not sooner, since this step's logs and evaluation belong in the script's own folder.
        folder = self.training.routine_folder
        self._borrow(self._trainer.args, output_dir=folder, save_total_limit=KEPT_ROUTINE_SAVES, push_to_hub=False)
        guard = Guard(self._link, f"gptlaunch could not have {_TITLE} save a checkpoint")
        with guard():
            save(*given, **named)
        self._has_failed_to_save = guard.has_failed

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        has_failed, self._has_failed_to_save = self._has_failed_to_save, False
        if not (args.save_only_model or self.training.steering.has_failed):
            with self.training.steering():
                path = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
                self.training.note_checkpoint(state.global_step, path, has_failed=has_failed)
        vars(args).update(self._own_arguments)
        self._own_arguments = {}
        self.training.stop_if_asked()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        with self.training.measuring():
            # The summary at the end is of the whole training.
            if logs and "train_runtime" not in logs:
                own = {_RENAMED.get(name, name): value for name, value in logs.items() if name not in _MEASURED_HERE}
                self.training.report(state.global_step, numbers_in(own))

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self.training.restart_clock()

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._link.beat()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._link.beat()

    def _step_aside_if_failed(self) -> None:
        if self.training.steering.has_failed:
            signals.release()


def _is_wrapped_for_ddp(trainer: Any) -> bool:
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        return True
    return any(type(module).__name__ == "DistributedDataParallel" for module in trainer.model_wrapped.modules())


def _settings(trainer: Any, args: Any, state: Any) -> dict[str, Any]:
    kind = trainer.accelerator.distributed_type.value
    batch, accum = state.train_batch_size, args.gradient_accumulation_steps
    global_batch = batch * accum * args.world_size
    if hasattr(trainer, "get_total_train_batch_size"):
        global_batch = trainer.get_total_train_batch_size(args)
    settings = {
        "trainer": type(trainer).__name__,
        "engine": _ENGINES.get(kind, "DDP"),
        **describe_model(trainer.model),
        "steps": state.max_steps,
        "batch": batch,
        "accum": accum,
        "global_batch": global_batch,
        "lr": args.learning_rate,
        "weight_decay": args.weight_decay,
        "clip": args.max_grad_norm,
        "seed": args.seed,
    }
    if kind == "DEEPSPEED":
        settings["zero"] = int(trainer.model_wrapped.zero_optimization_stage())
    elif kind != "FSDP":
        settings["zero"] = 0
    if trainer.accelerator.mixed_precision not in (None, "no"):
        settings["precision"] = str(trainer.accelerator.mixed_precision)
    return settings
