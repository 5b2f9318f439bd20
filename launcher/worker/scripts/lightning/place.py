"""Tracks and restores Lightning's place in its data.

By itself Lightning would read an epoch from the start again, with other random numbers. A checkpoint's seal has the
place, and the checkpoint has each rank's generators. At a resume we let Lightning begin that epoch as usual, and then
take it to where it was.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from ....store.scripts.continuation import continued_batch
from ...covers import Covers
from ..randomness import random_state, set_random_state
from ..training import Training, numbers_in
from . import order as lightning_order


class Place:
    def __init__(self, trainer: Any, training: Training, beat: Callable[[], None]) -> None:
        self._trainer, self._training, self._beat = trainer, training, beat
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.asked = {"accum": trainer.accumulate_grad_batches}
        self._epoch = self._batches = 0
        self._is_last_batch = False
        # What Lightning has still to do about the last step: "validation", "plateau" or nothing.
        self._owed: str | None = None
        # The generators when the epoch's iterator was made, and before its first batch.
        self._at_iter: Mapping[str, Any] = {}
        self._at_start: Mapping[str, Any] = {}
        # Whether we have set the order, because the ranks have changed.
        self._is_rearranged = False
        # The place to resume from, until we are there, and this rank's generators at it.
        self._target: Mapping[str, Any] | None = None
        self._states: Mapping[str, Any] | None = None

    def attach(self, covers: Covers) -> None:
        self._target = self._training.facts_resumed.get("place")
        covers.add(self._fit_loop, "_load_combined_loader_states", self._before_first_iter)
        covers.add(self._epoch_loop, "on_run_start", self._start_epoch)
        if self._target:
            covers.add(self._trainer._data_connector, "_prepare_dataloader", self._keep_batch_and_order)
            covers.add(self._fit_loop, "on_advance_start", self._before_epoch)

    @property
    def _loaders(self) -> list[Any]:
        combined = self._fit_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def _generators(self) -> list[Any]:
        owners: list[Any] = [owner for loader in self._loaders for owner in (loader, getattr(loader, "sampler", None))]
        return [owner.generator for owner in owners if hasattr(getattr(owner, "generator", None), "get_state")]

    @property
    def _unit(self) -> int:
        """Return the number of samples in one micro-batch on all the ranks."""
        batch = getattr(self._loaders[0], "batch_size", None) if self._loaders else None
        return int((batch or 1) * self._trainer.world_size)

    def _before_first_iter(self, load_states: Callable[[], None]) -> None:
        load_states()
        self._at_iter = random_state(self._generators)

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        if self._target and self._target["samples"]:
            self._go_on_within_epoch(start, fetcher)
            return
        self._target = None
        if self._trainer.current_epoch:
            self._at_iter = random_state(self._generators)
        start(fetcher)
        self._at_start = random_state(self._generators)
        self._epoch, self._batches, self._is_last_batch, self._owed = self._trainer.current_epoch, 0, False, None

    def note_step(self) -> None:
        self._batches = self._epoch_loop.batch_progress.current.ready
        self._is_last_batch = self._epoch_loop._num_ready_batches_reached()
        self._owed = "validation"

    def note_validation(self) -> None:
        self._owed = None

    def note_end_of_epoch(self) -> None:
        """Move to the next epoch, but only after this one's last batch.

        Lightning also ends an epoch that `max_steps` has cut short, and a longer run would go on in that one.
        """
        if self._is_last_batch:
            self._epoch, self._batches, self._is_last_batch, self._owed = self._epoch + 1, 0, False, "plateau"

    def note_end_of_training(self) -> None:
        self._owed = None

    def facts(self) -> dict[str, Any]:
        """Return what a seal records about the place. Every rank must call this."""
        metrics = dict(self._trainer.callback_metrics)
        if self._is_last_batch:
            # The epoch's end may monitor its means, and a resumed run would make no batch to take them from.
            metrics |= self._epoch_loop._results.metrics(on_step=False)["callback"]
        order = tie = None
        loader: Any = self._loaders[0] if len(self._loaders) == 1 else None
        if not lightning_order.is_plain(loader):
            tie = "its data is not in one plain DataLoader"
        elif not lightning_order.is_stream(loader):
            if self._batches or not isinstance(loader.sampler, sys.modules["torch"].utils.data.RandomSampler):
                order = lightning_order.order_of(loader, self._epoch, self._at_iter, self._at_start)
            if self._batches and order is None:
                tie = "its sampler has another order there"
        place = {
            "epoch": self._epoch,
            "samples": self._batches * self._unit,
            "is_last_batch": self._is_last_batch,
            "owed": self._owed,
            "order": order,
            "is_rearranged": self._is_rearranged,
            "metrics": numbers_in(metrics),
        }
        return {"place": place, "is_tied_by": tie, "asked_accum": self.asked["accum"]}

    def generators(self, now: Mapping[str, Any] | None) -> list[dict[str, Any]]:
        """Return every rank's generator states, for the checkpoint. `now` stands in for their present state."""
        own = {"at_iter": self._at_iter, "at_start": self._at_start, "now": now or self.random_state()}
        return self._training.peers.from_all(own)

    def random_state(self) -> dict[str, Any]:
        return random_state(self._generators)

    def take_generators(self, saved: list[dict[str, Any]]) -> None:
        if len(saved) == self._training.peers.count:
            self._states = saved[self._training.peers.rank]

    def _restore(self, moment: str) -> dict[str, Any]:
        if self._states and self._states[moment]:
            set_random_state(self._states[moment], self._generators)
        return self.random_state()

    def _keep_batch_and_order(self, prepare: Callable[..., Any], loader: Any, shuffle: bool, mode: Any) -> Any:
        loader, trainer, then = prepare(loader, shuffle=shuffle, mode=mode), self._trainer, self._training.facts_resumed
        if mode != "train" or then["is_tied_by"] or not lightning_order.is_plain(loader):
            return loader
        batch = self.asked["batch"] = loader.batch_size
        if "global_batch" not in self._training.demands:
            batch, accum = continued_batch(then, batch, self.asked["accum"], trainer.world_size)
            trainer.accumulate_grad_batches = accum
        order = then["place"]["order"]
        self._is_rearranged = bool(order) and (then["place"]["is_rearranged"] or then["ranks"] != trainer.world_size)
        if batch == loader.batch_size and not self._is_rearranged:
            return loader
        order = order if self._is_rearranged else None
        return lightning_order.rearranged(loader, batch, order, trainer.global_rank, trainer.world_size)

    def run(self, run: Callable[[], None]) -> None:
        """Run Lightning's loop over the epochs, from the checkpoint's place if there is one."""
        target, loop = self._target, self._fit_loop
        if target:
            self._rewind(target)
        if not (target and target["samples"] and loop.done):
            run()
            return
        # No step is left, but the last one's validation and the end of its epoch may be.
        for part in ("reset", "on_run_start", "on_advance_start", "advance", "on_advance_end", "on_run_end"):
            getattr(loop, part)()

    def _rewind(self, target: Mapping[str, Any]) -> None:
        """Make the loaded loops look as they did just before that epoch."""
        torch, loop = sys.modules["torch"], self._fit_loop
        metrics = {name: torch.tensor(value) for name, value in target["metrics"].items()}
        self._trainer._logger_connector._callback_metrics.update(metrics)
        for tracker in (loop.epoch_progress.total, loop.epoch_progress.current):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = target["epoch"]
        # A loader that has a state of its own gets it only while the loops count as restarting.
        loop.setup_data()
        if target["owed"] == "plateau":
            self._epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        for part in (loop, self._epoch_loop, self._epoch_loop.val_loop):
            part.on_iteration_done()
        total = self._epoch_loop.batch_progress.total
        total.started = total.processed = total.completed = total.ready
        self._epoch, self._owed = target["epoch"], None

    def _before_epoch(self, begin: Callable[[], None]) -> None:
        if self._target and not self._target["samples"]:
            self._restore("now")
        begin()

    def _go_on_within_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        target, loop = self._target, self._epoch_loop
        assert target
        self._target, self._batches = None, target["samples"] // self._unit
        self._is_last_batch = target["is_last_batch"]
        if self._is_last_batch and self._trainer.num_training_batches != float("inf"):
            self._batches = self._trainer.num_training_batches
        # A loop that is restarting makes no new iterator.
        loop._restarting = True
        start(fetcher)
        loop._restarting = False
        if all(hasattr(loader, "state_dict") for loader in self._loaders):
            fetcher.fetched += self._batches
        else:
            self._read_on(fetcher)
        fetcher.done |= self._is_last_batch
        self._restore("now")
        current = loop.batch_progress.current
        current.ready = current.started = current.processed = current.completed = self._batches
        loop.batch_progress.is_last_batch = self._is_last_batch
        self._owed = target["owed"]
        if self._owed == "validation":
            loop.on_advance_end(fetcher)

    def _read_on(self, fetcher: Any) -> None:
        if not self._epoch:
            for loader in filter(lightning_order.is_plain, self._loaders):
                # Workers that persist were started, and drew their seed, in this very epoch.
                loader._iterator = None
        self._at_iter = self._restore("at_iter")
        iter(fetcher)
        self._at_start = self._restore("at_start")
        if self._is_last_batch:
            return
        for _ in range(self._batches):
            next(fetcher, None)
            self._beat()
