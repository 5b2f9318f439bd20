"""Tracks and restores the Trainer's place in its data.

The Trainer works that out from its step. This fails in a stream, whose passes it cannot count, and once the global
batch has changed. In those two cases we bring it to the place that the checkpoint's seal has.
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...covers import Covers
from ..training import length_of
from .settings import replicas_of


class Place:
    def __init__(self, trainer: Any, beat: Callable[[], None]) -> None:
        self._trainer, self._beat = trainer, beat
        self._is_stream = length_of(trainer.train_dataset) is None
        # The passes that are over, and the samples that all the ranks have taken in this one.
        self._passes = self._samples = 0
        self._pass_samples: int | None = None
        self._has_changed_batch = self._is_skipping = self._was_skipped_whole = False
        self._feed: Iterator[Any] | None = None

    @property
    def _unit(self) -> int:
        """Return the number of samples in one micro-batch on all the ranks."""
        return int(self._trainer._train_batch_size * replicas_of(self._trainer))

    def prepare(self, facts: Mapping[str, Any], step: int) -> dict[str, Any]:
        """Take up a checkpoint's place. Return the Trainer's arguments that have to change for it."""
        args, place = self._trainer.args, facts.get("place")
        if not place or args.ignore_data_skip:
            return {}
        self._passes, self._samples = place["passes"], place["samples"]
        if self._is_stream:
            self._is_skipping = True
            return {"ignore_data_skip": True}
        global_batch = self._unit * args.gradient_accumulation_steps
        self._has_changed_batch = place["has_changed_batch"] or global_batch != facts["global_batch"]
        if not (self._has_changed_batch and args.max_steps < 0 and place["pass_samples"]):
            return {}
        left = (args.num_train_epochs - self._passes) * place["pass_samples"] - self._samples
        return {"max_steps": step + max(0, math.ceil(left / global_batch))}

    def begin(self, loader: Any, covers: Covers, load_random_state: Callable[[], None]) -> None:
        self._load_random_state = load_random_state
        if batches := length_of(loader):
            self._pass_samples = batches * self._unit
        if self._has_changed_batch:
            self._feed = self._batches_from(loader)
        if self._is_skipping and hasattr(loader, "set_epoch"):
            covers.add(loader, "set_epoch", lambda set_epoch, _: set_epoch(self._passes))
        if self._is_stream or self._feed:
            covers.add(self._trainer, "get_batch_samples", self._fetch)

    def _batches_from(self, loader: Any) -> Iterator[Any]:
        skip = sys.modules["accelerate"].skip_first_batches
        while True:
            loader.set_epoch(self._passes)
            for batch in skip(loader, self._samples // self._unit):
                self._samples += self._unit
                yield batch
            self._passes, self._samples = self._passes + 1, 0

    def _fetch(self, fetch: Callable[..., Any], batches: Iterator[Any], *rest: Any, **named: Any) -> Any:
        if self._feed:
            return fetch(self._feed, *rest, **named)
        was_skipping, self._is_skipping = self._is_skipping and self._samples > 0, False
        if was_skipping:
            for _ in itertools.islice(batches, self._samples // self._unit):
                self._beat()
            self._load_random_state()
        fetched = fetch(batches, *rest, **named)
        self._samples += len(fetched[0]) * self._unit
        self._was_skipped_whole |= was_skipping and not fetched[0]
        return fetched

    def end_pass(self) -> bool:
        """Return True if the pass was empty only because the checkpoint was at its end."""
        if self._is_stream:
            self._passes, self._samples = self._passes + 1, 0
        was_skipped_whole, self._was_skipped_whole = self._was_skipped_whole, False
        return was_skipped_whole

    def is_at_end_of_pass(self) -> bool:
        return not self._is_stream and float(self._trainer.state.epoch or 0).is_integer()

    def to_json(self) -> dict[str, Any]:
        passes, samples = self._passes, self._samples
        if self._pass_samples and not self._feed:
            share, whole = math.modf(self._trainer.state.epoch or 0)
            passes, samples = int(whole), round(share * self._pass_samples)
        place = {"passes": passes, "samples": samples, "pass_samples": self._pass_samples}
        return place | {"has_changed_batch": self._has_changed_batch}
