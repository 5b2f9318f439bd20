"""Defines the callback that follows one training of Lightning's Trainer."""

import contextlib
import functools
import inspect
import math
import os
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...covers import Covers
from ..hyperparameters import Hyperparameters
from ..link import Guard, Link, is_trial
from ..sealer import SaveRequest
from ..stopping import CutShort, signals
from ..tensors import is_finite
from ..training import Training, numbers_in
from . import savers
from .place import Place
from .settings import batch_of, engine_of, logged, settings_of

TITLE = "Lightning"
_SET_DEVICES = "Give its Trainer the job's devices and num_nodes."
# The key of our entry in Lightning's checkpoints.
_GENERATORS = "gptlaunch_generators"


class LightningCallback:
    def __init__(self, trainer: Any, link: Link, dataset: Any) -> None:
        self._trainer, self._link, self._data = trainer, link, dataset
        self.training = Training(link, TITLE, self._is_finite)
        self._covers = Covers()
        self._place = Place(trainer, self.training, link.beat)
        self._hyperparameters = Hyperparameters((), ())
        self._signals = signals.unclaimed()
        self._rate: dict[str, float] = {}
        self._is_save_due = self._is_routine = self._has_begun = False
        self._can_cut_validation = self._has_validated_batches = False
        self._saved_step = 0
        self._generators: list[dict[str, Any]] | None = None
        # The generators before the validation that is under way.
        self._before_validation: Mapping[str, Any] | None = None

    def attach(self) -> None:
        callbacks = self._trainer.callbacks
        # A step's loss has to be known before the script's own callbacks save that step.
        places = [callbacks.index(saver) for saver in self._trainer.checkpoint_callbacks]
        callbacks.insert(min(places, default=len(callbacks)), self)

    def detach(self, *, has_ended: bool) -> None:
        with self.training.steering():
            signals.release()
            self._covers.remove_all()
            self._trainer.callbacks = [callback for callback in self._trainer.callbacks if callback is not self]
            if "batch" in self._place.asked:
                self._trainer.accumulate_grad_batches = self._place.asked["accum"]
            is_early = any(one.wait_count >= one.patience for one in self._trainer.early_stopping_callbacks)
            self.training.end(self._trainer.lightning_module, has_ended=has_ended, has_stopped_early=is_early)

    def setup(self, trainer: Any, model: Any, stage: str) -> None:
        """Identify the training and hook into its loops. The ranks have met by now, and nothing is loaded yet."""
        training, loop = self.training, trainer.fit_loop
        if self._has_begun:
            return
        self._has_begun = True
        with training.resuming():
            training.join(trainer.strategy.root_device, trainer.world_size, _SET_DEVICES)
            folder = next(filter(savers.is_local, [*savers.local_folders(trainer), trainer.default_root_dir]), None)
            settings = (trainer.max_steps, trainer.max_epochs, numbers_in(model.hparams))
            training.identify(model, folder, self._data, settings)
            training.require_loadable(**engine_of(trainer))
            savers.return_to_folders(trainer, training.facts_resumed.get("folders", []), self._link.folder)
            self._covers.add(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._load)
            self._covers.add(trainer, "save_checkpoint", self._save)
            self._covers.add(loop, "run", self._run)
            self._covers.add(loop.epoch_loop, "on_advance_end", self._after_batch)
            self._covers.add(loop.epoch_loop.val_loop, "run", self._validate)
            self._covers.add(loop.epoch_loop.val_loop, "_on_evaluation_epoch_end", self._after_validation_batches)
            if self._link.job["keep"]:
                self._covers.add(trainer.strategy, "remove_checkpoint", self._remove_after_us)
            self._place.attach(self._covers)
        training.steering.has_failed = training.resuming.has_failed

    def _load(self, load: Callable[..., None], path: Any = None, *rest: Any, **named: Any) -> None:
        if not self.training.resumes:
            load(path, *rest, **named)
        elif "weights_only" in inspect.signature(load).parameters:
            # The checkpoint is this run's own, and may hold any object among the script's hyperparameters.
            load(str(self.training.resumes.path), weights_only=False)
        else:
            load(str(self.training.resumes.path))

    def on_load_checkpoint(self, trainer: Any, model: Any, checkpoint: Mapping[str, Any]) -> None:
        if self.training.resumes:
            self._place.take_generators(checkpoint.get(_GENERATORS, []))
            savers.carry_states_over(trainer, checkpoint, self.training.resumes.path)

    def on_fit_start(self, trainer: Any, model: Any) -> None:
        training = self.training
        if training.steering.has_failed:
            return
        with training.steering():
            self._hyperparameters = Hyperparameters(trainer.optimizers, trainer.lr_scheduler_configs)
            if is_trial():
                training.claim([])
            else:
                training.claim(savers.local_folders(trainer))

    def _run(self, run: Callable[[], None]) -> None:
        training, trainer = self.training, self._trainer
        training.begin(trainer.global_step)
        self._saved_step = trainer.global_step
        if training.resumes:
            with training.resuming():
                self._hyperparameters.apply_changes(training.facts_resumed.get("hyperparameters"))
        if training.is_over_at(trainer.global_step):
            return
        self._place.run(run)

    def on_train_start(self, trainer: Any, model: Any) -> None:
        training = self.training
        if training.steering.has_failed:
            return
        with training.steering():
            if training.folder_aside:
                for saver in trainer.checkpoint_callbacks:
                    saver.dirpath = training.folder_aside
            # By now Lightning has its own handlers, which would end the training without a save.
            training.hold_signals([n for n in self._signals if signal.getsignal(n) != signal.SIG_IGN])
        with training.measuring():
            settings = settings_of(trainer) | self._hyperparameters.as_settings(training.demands)
            training.report_settings(settings, self._place.asked)
        training.restart_clock()

    def on_train_batch_start(self, trainer: Any, model: Any, batch: Any, *_: Any) -> None:
        with self.training.measuring():
            self.training.add_tokens(batch)
            if trainer.optimizers:
                self._rate = {"lr": float(trainer.optimizers[0].param_groups[0]["lr"])}

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, *_: Any) -> None:
        training, numbers = self.training, {}
        self._link.beat()
        if training.steering.has_failed:
            return
        with training.measuring():
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            if loss is not None:
                # Lightning has divided it by the accumulation, also in an epoch's last and shorter step.
                training.add_loss(loss * trainer.accumulate_grad_batches, is_share=False)
            if trainer.global_step != training.step:
                numbers = logged(trainer, is_validation=False)
        if trainer.global_step == training.step:
            return
        with training.steering():
            self._place.note_step()
            self._is_save_due = training.end_step(trainer.global_step, numbers | self._rate)
        if training.steering.has_failed:
            signals.release()

    def _after_batch(self, validate_if_due: Callable[[Any], None], fetcher: Any) -> None:
        """Save if that is due, and then validate. Every hook of the batch has run by now."""
        if self._is_save_due:
            self._save_and_stop_if_asked()
        validate_if_due(fetcher)
        self._place.note_validation()

    def _save_and_stop_if_asked(self) -> None:
        training = self.training
        self._is_save_due, self._is_routine = False, training.is_routine and not training.stop_signal
        folder = training.routine_folder if self._is_routine else self._link.checkpoint_folder
        if training.step > self._saved_step:
            self._trainer.save_checkpoint(folder / f"lightning-{training.steps_before + training.step}.ckpt")
        self._is_routine = False
        training.stop_if_asked()

    def on_validation_start(self, trainer: Any, *_: Any) -> None:
        self._can_cut_validation = False
        if trainer.sanity_checking or self.training.steering.has_failed:
            return
        # Ranks can agree between two batches only if they all have as many.
        counts = self.training.peers.from_all(sum(trainer.num_val_batches))
        self._can_cut_validation = len(counts) == 1 or (len(set(counts)) == 1 and counts[0] < math.inf)

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._link.beat()
        if self._can_cut_validation and self.training.agree_on_stop():
            # The validation then ends normally, and so restores any weights that it has swapped for averaged ones.
            fetcher = trainer.fit_loop.epoch_loop.val_loop._data_fetcher
            fetcher.done, fetcher.batches = True, []

    def _validate(self, validate: Callable[[], Any]) -> Any:
        if self._trainer.sanity_checking or self.training.steering.has_failed:
            return validate()
        self._before_validation, self._has_validated_batches = self._place.random_state(), False
        try:
            with self.training.evaluating():
                return validate()
            if not self._has_validated_batches:
                self._trainer._logger_connector.epoch_end_reached()
                self._trainer.fit_loop.epoch_loop.val_loop._on_evaluation_epoch_end()
        except CutShort:
            pass
        finally:
            self._can_cut_validation = False
        self._save_and_stop_if_asked()

    def _after_validation_batches(self, end: Callable[[], None]) -> None:
        self._has_validated_batches = True
        if self.training.stop_signal:
            # The module may not be able to sum up so few batches, and that must not cost the save.
            with contextlib.suppress(Exception):
                end()
            # No logger and no callback may take a part of a validation for the whole.
            raise CutShort
        end()
        self._before_validation = None
        # What follows may be a save, which must not be interrupted.
        signals.end_patience()

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        with self.training.measuring():
            if not trainer.sanity_checking:
                self._place.note_validation()
                self.training.report(trainer.global_step, logged(trainer, is_validation=True))
        self.training.restart_clock()

    def on_train_epoch_end(self, *_: Any) -> None:
        self._place.note_end_of_epoch()

    def on_train_end(self, *_: Any) -> None:
        self._place.note_end_of_training()
        if not self.training.steering.has_failed:
            self.training.fail_if_diverged(is_last=True)

    def _is_finite(self) -> bool:
        return is_finite(self._trainer.optimizers, self._trainer.lightning_module)

    def _save(
        self, save: Callable[..., None], filepath: Any, weights_only: Any = None, *rest: Any, **named: Any
    ) -> None:
        trainer, training = self._trainer, self.training
        write = functools.partial(self._write, functools.partial(save, filepath, weights_only, *rest, **named))
        # A checkpoint that is saved while an exception passes is not saved by every rank.
        if trainer.interrupted or training.steering.has_failed or not savers.is_local(filepath):
            write()
            return
        facts = {
            **engine_of(trainer),
            "replicas": trainer.world_size,
            "global_batch": batch_of(trainer).get("global_batch"),
            "hyperparameters": self._hyperparameters.summary,
            "folders": savers.folders_to_store(trainer, self._link.folder),
        }
        with Guard(self._link, f"gptlaunch cannot note {TITLE}'s place in its data")():
            facts |= self._place.facts()
            self._generators = None if weights_only else self._place.generators(self._before_validation)
        if facts["engine"] not in ("DDP", "FSDP", "one process"):
            facts["is_tied_by"] = "that strategy cannot deal its state out again"
        needed = savers.paths_needed(trainer)
        saving = SaveRequest(
            step=trainer.global_step,
            path=Path(os.path.abspath(filepath)),
            write=write,
            facts=facts,
            is_resumable=not weights_only,
            is_routine=self._is_routine,
            is_needed=lambda seal: str(seal.path) in needed,
        )
        if training.save(saving) and saving.is_resumable:
            self._saved_step = saving.step
            if training.resumes:
                # Lightning would never rotate away the checkpoint that it has resumed from.
                trainer._checkpoint_connector._ckpt_path = None
        training.sealer.tidy_up()
        self._generators = None

    def _write(self, save: Callable[[], None]) -> None:
        save()
        # An AsyncCheckpointIO has only begun to write, with its one thread.
        if writer := getattr(self._trainer.strategy.checkpoint_io, "_executor", None):
            writer.submit(int).result()

    def _remove_after_us(self, remove: Callable[[Any], None], path: Any) -> None:
        """Remove a checkpoint once our tidying is done, since --keep may be removing the same one."""
        self._link.finish_tidying()
        remove(path)

    def on_save_checkpoint(self, trainer: Any, model: Any, checkpoint: dict[str, Any]) -> None:
        if self._generators:
            checkpoint[_GENERATORS] = self._generators
