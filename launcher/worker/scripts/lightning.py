"""Follows Lightning's Trainer through a callback."""

import functools
import importlib
import inspect
import math
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .imports import Adaptation
from .link import Guard, Link
from .stopping import signals
from .training import KEPT_ROUTINE_SAVES, Training, describe_model, numbers_in

_TITLE = "Lightning"
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_ENGINES = {"DDPStrategy": "DDP", "FSDPStrategy": "FSDP", "SingleDeviceStrategy": "one process"}
_PRECISIONS = {"bf16": "bf16", "16": "fp16", "32": "fp32", "64": "fp64"}
_VALIDATION_LOSSES = ("val_loss", "val/loss", "valid_loss", "validation_loss")
_SET_DEVICES = "Give its Trainer the job's devices and num_nodes."
# These call `fit` only to try something out.
_TUNERS = ("LearningRateFinder", "BatchSizeFinder")


def adaptations(link: Link) -> dict[str, Adaptation]:
    def adapt_safely(package: str, module: Any) -> None:
        with Guard(link, f"gptlaunch cannot follow {_TITLE}")():
            _follow_trainings(package, module, link)

    return {f"{package}.trainer.trainer": functools.partial(adapt_safely, package) for package in _PACKAGES}


def _follow_trainings(package: str, module: Any, link: Link) -> None:
    fit = module.Trainer.fit
    base = importlib.import_module(f"{package}.callbacks.callback").Callback
    callback_type = type("GptlaunchCallback", (_Callback, base), {})
    signature = inspect.signature(fit)

    @functools.wraps(fit)
    def followed_fit(trainer: Any, *given: Any, **named: Any) -> Any:
        callback = None
        with Guard(link, f"gptlaunch cannot follow {_TITLE}")():
            if _can_follow(trainer, link):
                call = signature.bind(trainer, *given, **named)
                callback = callback_type(trainer, link)
                if callback.training.resume_from:
                    call.arguments["ckpt_path"] = callback.training.resume_from
                    # It is this run's own, and holds whatever objects the script has among its hyperparameters.
                    if "weights_only" in signature.parameters:
                        call.arguments.setdefault("weights_only", False)
                    given, named = call.args[1:], call.kwargs
                callback.attach()
        try:
            return fit(trainer, *given, **named)
        finally:
            if callback:
                callback.detach()

    module.Trainer.fit = followed_fit


def _can_follow(trainer: Any, link: Link) -> bool:
    if type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher":
        link.warn(f'{_TITLE} spawns processes of its own, which gptlaunch cannot follow. Use strategy="ddp".')
        return False
    return not any(type(one).__name__ in _TUNERS and one._early_exit for one in trainer.callbacks)


class _Callback:
    def __init__(self, trainer: Any, link: Link) -> None:
        self._trainer, self._link = trainer, link
        self.training = Training(link, _TITLE)
        self._signals = signals.unclaimed()
        self._step = 0
        self._rate: dict[str, float] = {}
        self._is_save_due = False

    def attach(self) -> None:
        save = self._trainer.save_checkpoint

        def noted_save(filepath: Any, weights_only: Any = None, *rest: Any, **named: Any) -> None:
            save(filepath, weights_only, *rest, **named)
            # One that is saved as an exception passes is not saved by every rank.
            with self.training.measuring():
                if not (weights_only or "://" in str(filepath) or self._trainer.interrupted):
                    self.training.note_checkpoint(self._trainer.global_step, str(filepath), is_whole=True)

        self._trainer.save_checkpoint = noted_save
        self._trainer.callbacks.append(self)

    def detach(self) -> None:
        with self.training.steering():
            signals.release()
            del self._trainer.save_checkpoint
            self._trainer.callbacks = [callback for callback in self._trainer.callbacks if callback is not self]

    def on_train_start(self, trainer: Any, model: Any) -> None:
        self._step = trainer.global_step
        with self.training.steering():
            if self._link.is_trial:
                for saver in trainer.checkpoint_callbacks:
                    saver.dirpath = self.training.folder_aside
            self.training.begin(trainer.strategy.root_device, trainer.world_size, self._step, _SET_DEVICES)
            # By now Lightning has its own handlers, which would end the training without a save.
            self.training.hold_signals([n for n in self._signals if signal.getsignal(n) != signal.SIG_IGN])
        with self.training.measuring():
            self.training.report_settings(_settings(trainer, model))

    def on_train_batch_start(self, trainer: Any, model: Any, batch: Any, *_: Any) -> None:
        with self.training.measuring():
            self.training.add_tokens(batch)
            if trainer.optimizers:
                self._rate = {"lr": float(trainer.optimizers[0].param_groups[0]["lr"])}

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, *_: Any) -> None:
        self._link.beat()
        logged = {}
        with self.training.measuring():
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            if loss is not None:
                # Lightning has divided it by the accumulation, also in an epoch's last and shorter step.
                self.training.add_loss(loss * trainer.accumulate_grad_batches, is_share=False)
            if trainer.global_step != self._step:
                logged = _logged(trainer, is_validation=False)
        if trainer.global_step == self._step or self.training.steering.has_failed:
            return
        self._step = trainer.global_step
        with self.training.steering():
            self._is_save_due |= self.training.end_step(self._step, logged | self._rate)
        if self.training.steering.has_failed:
            signals.release()
        # After an epoch's last batch, Lightning goes on rightly only from the epoch's end.
        elif not trainer.is_last_batch:
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        self._save_if_due(trainer)

    def _save_if_due(self, trainer: Any) -> None:
        if not self._is_save_due:
            return
        self._is_save_due = False
        folder = Path(self.training.routine_folder) if self.training.is_routine else self._link.checkpoint_folder
        with Guard(self._link, f"gptlaunch could not save {_TITLE}'s checkpoint")():
            trainer.save_checkpoint(folder / f"lightning-{self._link.steps_before}.ckpt")
            if self.training.is_routine and self._link.is_first_rank:
                _remove_older(trainer, folder)
        self.training.restart_save_clock()
        self.training.stop_if_asked()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._link.beat()

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        with self.training.measuring():
            if not trainer.sanity_checking:
                self.training.report(trainer.global_step, _logged(trainer, is_validation=True))
        self.training.restart_clock()


def _remove_older(trainer: Any, folder: Path) -> None:
    saved = sorted(folder.glob("lightning-*.ckpt"), key=lambda path: int(path.stem.removeprefix("lightning-")))
    for path in saved[:-KEPT_ROUTINE_SAVES]:
        trainer.strategy.remove_checkpoint(path)


def _logged(trainer: Any, *, is_validation: bool) -> dict[str, float]:
    """What the module has logged. Lightning keeps the last value of each name, so they are told apart by name."""
    own = {name: value for name, value in trainer.callback_metrics.items() if name.startswith("val") == is_validation}
    numbers = numbers_in({name: value for name, value in own.items() if name not in ("loss", "step")})
    for name in _VALIDATION_LOSSES:
        if name in numbers:
            numbers["val_loss"] = numbers.pop(name)
            break
    return numbers


def _settings(trainer: Any, model: Any) -> dict[str, Any]:
    strategy = type(trainer.strategy).__name__
    settings = {
        "trainer": _TITLE,
        "engine": _ENGINES.get(strategy, strategy.removesuffix("Strategy")),
        **describe_model(model),
        "accum": trainer.accumulate_grad_batches,
    }
    if strategy == "FSDPStrategy":
        # A rank sees only its own shards.
        del settings["parameters"], settings["trained_parameters"]
    if strategy == "DeepSpeedStrategy":
        settings["zero"] = trainer.strategy.config.get("zero_optimization", {}).get("stage", 0)
    elif settings["engine"] in ("DDP", "one process"):
        settings["zero"] = 0
    precision = str(trainer.precision).partition("-")[0]
    settings["precision"] = _PRECISIONS.get(precision, precision)
    if 0 < (steps := trainer.estimated_stepping_batches) < math.inf:
        settings["steps"] = int(steps)
    if batch := getattr(trainer.train_dataloader, "batch_size", None):
        settings["batch"] = batch
        if strategy != "ModelParallelStrategy":
            settings["global_batch"] = batch * settings["accum"] * trainer.world_size
    return settings
