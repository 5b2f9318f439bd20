"""Takes Lightning's Trainer through two steps, a validation and a save."""

import functools
import sys
from typing import Any

from ..pretend_gpu.ledger import LEDGER
from . import census
from .batches import STEPS
from .watch import Watch


def adapt(module: Any, rehearsal: Any) -> None:
    package = module.__name__.removesuffix(".trainer.trainer")
    callback_type = type("RehearsalCallback", (_Steps, sys.modules[f"{package}.callbacks"].Callback), {})
    fit, save, watch = module.Trainer.fit, module.Trainer.save_checkpoint, rehearsal.watch

    @functools.wraps(fit)
    def short_fit(trainer: Any, *given: Any, **named: Any) -> Any:
        trainer.callbacks.insert(0, callback_type(watch))
        watch.is_led = True
        try:
            result = fit(trainer, *given, **named)
        finally:
            watch.is_led = False
        watch.has_cut_training = trainer.should_stop
        return result

    @functools.wraps(save)
    def watched_save(*given: Any, **named: Any) -> Any:
        with watch.stage("saving"):
            return save(*given, **named)

    module.Trainer.fit, module.Trainer.save_checkpoint = short_fit, watched_save


class _Steps:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._steps = 0
        self._step_before: int | None = None

    def on_train_batch_start(self, trainer: Any, model: Any, *_: Any) -> None:
        if self._step_before is None:
            self._step_before = trainer.global_step
            self._watch.model = self._watch.model or census.of_model(trainer.strategy.model)
            self._watch.begin_step()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step == self._step_before:
            return
        self._step_before = None
        self._watch.end_step()
        self._steps += 1
        if self._steps >= STEPS:
            # Lightning validates and saves before it stops.
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
            trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and 1
            trainer.should_stop = True

    def on_validation_start(self, *_: Any) -> None:
        LEDGER.stage = "evaluation"

    def on_validation_end(self, *_: Any) -> None:
        LEDGER.stage = "between steps"
