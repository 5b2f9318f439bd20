"""Defines the callback that follows one training of Hugging Face's Trainer."""

import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....store.scripts.continuation import continued_batch
from ....store.scripts.seals import Seal
from ...covers import Covers
from ..hyperparameters import Hyperparameters
from ..link import Link, is_trial
from ..randomness import random_state, set_random_state
from ..sealer import SaveRequest
from ..stopping import CutShort, signals
from ..tensors import is_finite
from ..training import Training, numbers_in
from .place import Place
from .saved_models import keep_model_files
from .settings import engine_of, is_replicated, replicas_of, set_batch, settings_of, tie_to_ranks, trains_alone
from .universal import made_universal

TITLE = "the Trainer"
_RENAMED = {"eval_loss": "val_loss"}
# The Trainer's values of these are means since its last log, or a step ahead. Ours are each step's own.
_MEASURED_HERE = ("loss", "learning_rate", "step")
_MARKED = ("learning_rate", "max_steps", "num_train_epochs", "seed", "weight_decay", "lr_scheduler_type")


class TrainerCallback:
    def __init__(self, trainer: Any, link: Link) -> None:
        self._trainer, self._link = trainer, link
        self.training = Training(link, TITLE, self._is_finite)
        self._covers = Covers()
        self._place = Place(trainer, link.beat)
        self._hyperparameters: Hyperparameters | None = None
        self._asked = {"batch": trainer.args.train_batch_size, "accum": trainer.args.gradient_accumulation_steps}
        # The script's values of the arguments that we change for as long as the training lasts.
        self._own_arguments: dict[str, Any] = {}
        self._rate: dict[str, float] = {}
        self._token_share = 1.0
        self._is_routine = self._is_ours = self._is_in_epoch = self._is_evaluating = self._owes_evaluation = False
        self._can_seal, self._has_saved_once = True, False
        self._saved_step = 0
        self._random_source: str | None = None
        self._own_folder: str | None = None

    def attach(self, asked_for: Any) -> Any:
        """Hook into the Trainer, and return the checkpoint to resume from. `asked_for` is the script's choice."""
        trainer, args, training = self._trainer, self._trainer.args, self.training
        training.join(args.device, args.world_size)
        settings = [getattr(args, name) for name in _MARKED]
        training.identify(trainer.model, args.output_dir, trainer.train_dataset, settings)
        if training.folder_aside:
            training.claim([])
        else:
            training.claim([args.output_dir])
        if training.resumes:
            self._prepare_resume()
        # After an early evaluate(), accelerate takes the model for prepared, and would not wrap it for DDP.
        if trains_alone(trainer) and getattr(trainer.model, "_is_accelerate_prepared", False):
            trainer.model._is_accelerate_prepared = False
        self._covers.add(trainer, "training_step", self._measured_step)
        self._covers.add(trainer, "_save_checkpoint", self._save)
        self._covers.add(trainer, "_evaluate", self._evaluate)
        trainer.add_callback(self)
        training.hold_signals(signals.unclaimed())
        if training.resumes:
            return str(training.resumes.path)
        return self._own_choice(asked_for)

    def _own_choice(self, asked_for: Any) -> Any:
        """Return the script's own choice, for a training of which the run has no checkpoint."""
        path = asked_for
        if asked_for is True and os.path.isdir(self._trainer.args.output_dir):
            path = sys.modules["transformers.trainer_utils"].get_last_checkpoint(self._trainer.args.output_dir)
        if not (isinstance(path, str | os.PathLike) and self._link.keeps_records):
            return self.training.peers.from_first(asked_for)
        path = Path(os.path.abspath(path))
        seal = next((seal for seal in self._link.checkpoints.seals() if seal.path == path), None)
        if seal is None and self._link.checkpoints.was_sealed_earlier(path):
            asked_for = None
        elif seal is None:
            self._link.warn(f"The script goes on from {path}, which this run has not saved.")
        elif not seal.is_resumable:
            self._link.warn(f"{path} is not enough to go on from, so the training starts over.")
            asked_for = None
        return self.training.peers.from_first(asked_for)

    def _prepare_resume(self) -> None:
        trainer, training = self._trainer, self.training
        then = training.facts_resumed
        training.require_loadable(**engine_of(trainer))
        if "global_batch" not in training.demands:
            batch, accum = continued_batch(then, **self._asked, replicas=replicas_of(trainer))
            if {"batch": batch, "accum": accum} != self._asked:
                self._borrow(per_device_train_batch_size=batch, gradient_accumulation_steps=accum)
                set_batch(trainer)
        assert training.resumes
        self._borrow(**self._place.prepare(then, training.resumes.step - training.steps_before))
        self._covers.add(trainer, "get_train_dataloader", self._loader_with_own_batch)
        self._covers.add(trainer, "_load_rng_state", lambda load, path: load(self._random_source or path))
        self._covers.add(trainer, "_load_optimizer_and_scheduler", self._load)
        self._covers.add(sys.modules["transformers.trainer"], "deepspeed_load_checkpoint", self._load_into_deepspeed)

    def _loader_with_own_batch(self, make: Callable[[], Any]) -> Any:
        """Make the loader with this launch's batch size. transformers 4 has taken the checkpoint's by now."""
        if not self._trainer.args.auto_find_batch_size:
            self._trainer._train_batch_size = self._trainer.args.train_batch_size
        return make()

    def _load(self, load: Callable[..., None], *given: Any, **named: Any) -> None:
        with self.training.resuming():
            self._note_hyperparameters()
        load(*given, **named)

    def _load_into_deepspeed(self, load: Callable[..., None], engine: Any, path: str, *rest: Any, **named: Any) -> None:
        then, peers = self.training.facts_resumed, self.training.peers
        if not then.get("zero") or then["ranks"] == peers.count:
            self._load(load, engine, path, *rest, **named)
            return
        with made_universal(engine, Path(path), self._link, peers) as universal:
            self._load(load, engine, str(universal), *rest, **named)

    def _note_hyperparameters(self) -> Hyperparameters:
        if self._hyperparameters is None:
            self._hyperparameters = Hyperparameters([self._trainer.optimizer], [self._trainer.lr_scheduler])
        return self._hyperparameters

    def _borrow(self, **values: Any) -> None:
        for name, value in values.items():
            self._own_arguments.setdefault(name, getattr(self._trainer.args, name))
            setattr(self._trainer.args, name, value)

    def detach(self, *, has_ended: bool) -> None:
        with self.training.steering():
            signals.release()
            vars(self._trainer.args).update(self._own_arguments)
            self._covers.remove_all()
            if self in self._trainer.callback_handler.callbacks:
                self._trainer.remove_callback(self)
            self.training.end(self._trainer.model, has_ended=has_ended, has_stopped_early=self._has_stopped_early())

    def _has_stopped_early(self) -> bool:
        return any(
            callback.early_stopping_patience_counter >= callback.early_stopping_patience
            for callback in self._trainer.callback_handler.callbacks
            if hasattr(callback, "early_stopping_patience_counter")
        )

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        training = self.training
        # Change the folder only now, since the script may have resumed from its own.
        if is_trial():
            args.output_dir, args.push_to_hub = training.folder_aside, False
        elif training.folder_aside:
            self._borrow(output_dir=training.folder_aside)
        with training.resuming() if training.resumes else training.steering():
            training.begin(state.global_step)
            self._saved_step = state.global_step
            hyperparameters = self._note_hyperparameters()
            self._place.begin(train_dataloader, self._covers, self._load_random_state)
            if training.resumes:
                hyperparameters.apply_changes(training.facts_resumed.get("hyperparameters"))
                self._renew_state(args, state)
        if trains_alone(self._trainer):
            self._link.fail("The Trainer has not wrapped the model for DDP, so each rank would train one of its own.")
        with training.measuring():
            settings = settings_of(self._trainer, self._note_hyperparameters())
            # Ranks that share a batch each count their part of it.
            self._token_share = replicas_of(self._trainer) / args.world_size
            training.report_settings(settings, self._asked)
        if training.facts_resumed.get("owes_evaluation") and not training.steering.has_failed:
            self._make_owed_evaluation(state, control)
        is_over = state.global_step >= state.max_steps or training.is_over_at(state.global_step)
        if state.global_step and (is_over or self._has_stopped_early()):
            # Resumed within an epoch, the Trainer would make one step too many.
            self._covers.add(self._trainer, "get_batch_samples", lambda *_, **__: ([], None))
            control.should_training_stop = True
        self._step_aside_if_failed()

    def _renew_state(self, args: Any, state: Any) -> None:
        """Update the loaded state, which has the intervals, the batch and the paths of the launch that saved it."""
        state.compute_steps(args, state.max_steps)
        state.train_batch_size = self._trainer._train_batch_size
        best = Path(args.output_dir, f"checkpoint-{state.best_global_step}")
        if state.best_global_step and best.is_dir():
            state.best_model_checkpoint = str(best)
        # By default the Trainer leaves these out, and early stopping would count its patience anew.
        for callback in self._trainer.callback_handler.callbacks:
            saved = state.stateful_callbacks.get(type(callback).__name__)
            if isinstance(saved, dict):
                vars(callback).update(saved.get("attributes", {}))

    def _load_random_state(self) -> None:
        assert self.training.resumes
        self._trainer._load_rng_state(str(self.training.resumes.path))

    def _make_owed_evaluation(self, state: Any, control: Any) -> None:
        """Evaluate and save the step again, as a run that was never stopped would have."""
        trainer = self._trainer
        self._load_random_state()
        control.should_log, control.should_evaluate, control.should_save = False, True, True
        self._is_ours = True
        trainer._maybe_log_save_evaluate(None, None, trainer.model_wrapped, None, state.epoch, None, time.time())
        if not self._is_ours:
            self._random_source = str(self._checkpoint_path())
        self._is_ours = False

    def _measured_step(self, step: Callable[..., Any], model: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
        with self.training.measuring():
            self.training.add_tokens(inputs, self._token_share)
        loss = step(model, inputs, *rest, **named)
        # No callback gets the loss, and the Trainer's log hides one that is not finite.
        with self.training.measuring():
            self.training.add_loss(loss)
        return loss

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._is_in_epoch = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_in_epoch = False
        if self._place.end_pass() and state.global_step < state.max_steps:
            control.should_training_stop = False

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        with self.training.measuring():
            self._rate = {"lr": float(self._trainer.optimizer.param_groups[0]["lr"])}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        training = self.training
        if training.steering.has_failed:
            return
        with training.steering():
            was_skipped = bool(self._trainer.accelerator.optimizer_step_was_skipped)
            is_due = training.end_step(state.global_step, self._rate, was_skipped=was_skipped)
            # An evaluation would take the decision to save back.
            may_be_overruled = control.should_evaluate and args.save_strategy == "best"
            self._is_routine = training.is_routine and not (control.should_save or may_be_overruled)
            if is_due and (self._is_routine or not training.is_routine):
                control.should_save = self._is_ours = True
        self._step_aside_if_failed()

    def _evaluate(self, evaluate: Callable[..., Any], *given: Any, **named: Any) -> Any:
        training, trainer = self.training, self._trainer
        if training.steering.has_failed:
            return evaluate(*given, **named)
        randomness, self._is_evaluating = random_state(), True
        try:
            with training.evaluating():
                if not training.stop_signal:
                    return evaluate(*given, **named)
        except CutShort:
            pass
        finally:
            self._is_evaluating = False
        if trainer.state.global_step > self._saved_step:
            set_random_state(randomness)
            self._is_routine, self._is_ours, self._owes_evaluation = False, True, True
            trainer._save_checkpoint(trainer.model_wrapped, None)
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        training.stop_if_asked()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._link.beat()
        if self._is_evaluating and self.training.agree_on_stop():
            raise CutShort

    def _checkpoint_path(self) -> Path:
        return Path(os.path.abspath(self._trainer.args.output_dir), f"checkpoint-{self._trainer.state.global_step}")

    def _save(self, save: Callable[..., None], *given: Any, **named: Any) -> None:
        trainer, args = self._trainer, self._trainer.args
        is_routine, is_ours, self._is_routine, self._is_ours = self._is_routine, self._is_ours, False, False
        if self.training.steering.has_failed or not self._can_seal:
            save(*given, **named)
            return
        keep = max(args.save_total_limit or 0, 0)
        borrowed: dict[str, Any] = {}
        if self._link.is_first_rank:
            # We remove older checkpoints once this one counts. Only another node's own disk is left to the Trainer.
            borrowed["save_total_limit"] = None
        if is_ours:
            # Weights alone are not enough to resume from.
            borrowed["save_only_model"] = False
        if is_routine:
            # Change the folder only now, since this step's logs and evaluation belong in the script's own.
            borrowed |= {"output_dir": str(self.training.routine_folder), "push_to_hub": False}
        own = {name: getattr(args, name) for name in borrowed}
        vars(args).update(borrowed)
        try:
            saving = SaveRequest(
                step=trainer.state.global_step,
                path=self._checkpoint_path(),
                write=functools.partial(save, *given, **named),
                facts=self._facts(),
                is_resumable=not args.save_only_model,
                is_routine=is_routine,
                keep=keep,
                is_needed=self._is_best,
            )
            if self.training.save(saving):
                if saving.is_resumable:
                    self._saved_step = saving.step
                if not (self._has_saved_once or is_trial()):
                    self._has_saved_once = True
                    keep_model_files(trainer, saving.path, self._link)
                # A subclass may save under other names, and then has to rotate them itself.
                self._can_seal = self.training.peers.from_first(saving.path.exists())
        finally:
            # The script's callbacks look for the checkpoint in `output_dir`.
            self._own_folder = own.pop("output_dir", None)
            vars(args).update(own)

    def _is_best(self, seal: Seal) -> bool:
        """Return whether this is the Trainer's best checkpoint, by step or by path.

        The two differ if the best step was not saved.
        """
        state = self._trainer.state
        return seal.path.name in (f"checkpoint-{state.best_global_step}", Path(state.best_model_checkpoint or "").name)

    def _is_finite(self) -> bool:
        trainer = self._trainer
        # Under DDP, what is saved is the state of rank 0.
        if is_replicated(trainer) and not trainer.args.should_save:
            return True
        return is_finite([trainer.optimizer], trainer.model)

    def _facts(self) -> dict[str, Any]:
        trainer, args = self._trainer, self._trainer.args
        replicas = replicas_of(trainer)
        # The Trainer evaluates after an epoch's last step has been saved, and would not come back to that.
        ends_epoch = self._is_in_epoch and self._place.is_at_end_of_pass()
        return {
            **engine_of(trainer),
            "is_tied_by": tie_to_ranks(trainer),
            "reads_own_shard": trainer.deepspeed is not None and not trainer.deepspeed.zero_elastic_checkpoint(),
            "replicas": replicas,
            "global_batch": trainer._train_batch_size * args.gradient_accumulation_steps * replicas,
            "asked_accum": self._asked["accum"],
            "hyperparameters": self._note_hyperparameters().summary,
            "place": self._place.to_json(),
            "owes_evaluation": self._owes_evaluation or (ends_epoch and args.eval_strategy == "epoch"),
        }

    def on_save(self, args: Any, *_: Any, **__: Any) -> None:
        args.output_dir = self._own_folder or args.output_dir
        self._own_folder = None
        self.training.sealer.tidy_up()
        self.training.stop_if_asked()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        with self.training.measuring():
            # The summary at the end is of the whole training.
            if logs and "train_runtime" not in logs:
                own = {_RENAMED.get(name, name): value for name, value in logs.items() if name not in _MEASURED_HERE}
                self.training.report(state.global_step, numbers_in(own))
            elif logs:
                # The Trainer is about to look through its checkpoints.
                self._link.finish_tidying()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if not self.training.steering.has_failed:
            self.training.fail_if_diverged(is_last=True)

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self.training.restart_clock()

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._link.beat()

    def _step_aside_if_failed(self) -> None:
        if self.training.steering.has_failed:
            signals.release()
