"""Follows a job's steps on the pretend GPU, ends it after the second, and sums up what it has used."""

import functools
import gc
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..pretend_gpu.allocator import Block, most_mapped, most_reserved
from ..pretend_gpu.costs import WORK
from ..pretend_gpu.cuda import Card
from ..pretend_gpu.install import install_hollow_gpu
from ..pretend_gpu.ledger import LEDGER, is_in_backward
from ..pretend_gpu.mailbox import Mailbox
from ..pretend_gpu.values import MADE_UP, is_made_up
from . import batches, census, pickled_files
from .batches import STEPS

# A loop whose optimizers take turns, or whose loader reads ahead, may need a few more.
_MOST_STEPS = 6


def begin(_: Any, rehearsal: Any) -> None:
    rehearsal.watch = Watch(rehearsal.brief, rehearsal.folder, rehearsal.end)


class Watch:
    def __init__(self, brief: dict[str, Any], folder: Any, end: Callable[[], None]) -> None:
        self._brief, self._end = brief, end
        self.steps = self.forward_passes = 0
        # While a trainer's adaptation counts the steps, the rules for a plain loop do not apply.
        self.is_led = False
        # The Trainer's adaptation counts an evaluation's predictions itself.
        self.counts_predictions = False
        self.has_training_loader = self.has_cut_loop = self.has_extra_step = False
        # This holds from the early end of a training until a trainer begins another.
        self.has_cut_training = False
        # This says why an error would now be no proof of a fault in the job.
        self.doubt: str | None = None
        # These are the bytes that each step of a loop adds to those it keeps, and the steps of its epoch, if known.
        self.pile: tuple[int, int | None] | None = None
        self.settings: dict[str, Any] = {}
        self.not_rehearsed: set[str] = set()
        self.shapes: dict[str, list[int]] = {}
        self._host_after_set_up = 0
        self.model: census.Census | None = None
        self._rounds_stepped: Counter[int] = Counter()
        self._stepped: set[int] = set()
        self._work_before: Counter[str] = Counter()
        self._step_work: Counter[str] = Counter()
        self._work_at_update: Counter[str] = Counter()
        self._results_after: dict[int, set[Block]] = {}
        name, memory, capability, on_node = brief["card"]
        mailbox = Mailbox(folder, brief["rank"], brief["ranks"])
        gpu = install_hollow_gpu(Card(name, memory, tuple(capability), on_node), brief["rank"] % on_node, mailbox)
        gpu.on_forward = self._on_forward
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)
        torch.nn.modules.module.register_module_parameter_registration_hook(_collect_garbage)
        batches.install(self)
        pickled_files.install(brief["scratch"])
        self._note_compiling()

    def _note_compiling(self) -> None:
        compile_ = torch.compile

        @functools.wraps(compile_)
        def noted(*given: Any, **named: Any) -> Any:
            if given and isinstance(given[0], torch.nn.Module):
                self.not_rehearsed.add("torch.compile: the model ran as it is, which usually takes more memory")
            return compile_(*given, **named)

        torch.compile = noted

    @property
    def has_trained(self) -> bool:
        return bool(self.steps or self._stepped)

    @property
    def has_enough_steps(self) -> bool:
        rounds = [self._rounds_stepped[one] + (one in self._stepped) for one in {*self._rounds_stepped, *self._stepped}]
        return min(rounds, default=0) >= STEPS

    @property
    def has_read_made_up(self) -> bool:
        return bool(MADE_UP)

    def may_be_made_up(self, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return is_made_up(getattr(value, "_local_tensor", value))
        return isinstance(value, float)

    def has_finished_by(self, error: BaseException | None) -> bool:
        """Return whether the error only says that we have ended the loop's data."""
        return isinstance(error, StopIteration) and self.has_enough_steps

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        before, LEDGER.stage = LEDGER.stage, name
        try:
            yield
        except BaseException:
            if name == "saving" and int(os.environ["WORLD_SIZE"]) > 1:
                self.doubt = "That is in a save, for which the other ranks' answers were made up."
            raise
        finally:
            LEDGER.stage = before

    def _on_forward(self) -> None:
        self.forward_passes += 1
        is_training, was_in_forward = torch.is_grad_enabled(), LEDGER.note_phase() == "forward"
        LEDGER.begin_forward()
        if is_training and self.model is None:
            self.model = census.of_running_model()
        if self.is_led or LEDGER.stage == "optimizer":
            return
        if is_training:
            self._on_training_forward()
        # Recomputation turns gradients off within a training step too.
        elif not was_in_forward and LEDGER.stage != "evaluation" and census.is_evaluating():
            LEDGER.stage = "evaluation"

    def _on_training_forward(self) -> None:
        if self._stepped:
            has_enough = self.has_enough_steps
            self.end_step(self._work_at_update)
            # A loader that has read ahead gets to end its epoch, after which a script often evaluates and saves.
            waits_for_epoch = self.has_training_loader and self.steps <= STEPS + self.has_extra_step
            if (has_enough and not waits_for_epoch) or self.steps >= _MOST_STEPS:
                self.has_cut_loop = True
                self._end()
        if LEDGER.stage != "forward":
            self.begin_step()

    def begin_step(self) -> None:
        LEDGER.stage, self.doubt = "forward", None
        # A loader that reads ahead makes one more step after it has been cut.
        self.has_cut_training &= not self.is_led
        LEDGER.begin_forward()
        self._work_before = WORK.copy()
        self._host_after_set_up = LEDGER.host_live

    def end_step(self, work: Counter[str] = WORK) -> None:
        self.steps += 1
        self._rounds_stepped.update(self._stepped)
        self._stepped.clear()
        # A later step of a plain loop may be a short one, at the end of an epoch.
        done = work - self._work_before
        if done["model_flops"] >= self._step_work["model_flops"]:
            self._step_work = done
        LEDGER.stage = "between steps"

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if not is_in_backward():
            LEDGER.stage = "optimizer"
        if not self.has_trained:
            census.label_weights()

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if id(optimizer) not in self._rounds_stepped or not is_in_backward():
            census.label_state(optimizer)
        self._stepped.add(id(optimizer))
        self._work_at_update = WORK.copy()
        if not (self.is_led or is_in_backward()):
            LEDGER.stage = "between steps"
            self._results_after[self.steps] = LEDGER.live_results()

    @property
    def loop_steps(self) -> int:
        return len(self._results_after)

    def bytes_kept_per_step(self) -> int:
        """Return the bytes of the results that a plain loop's last step has added to those of the earlier ones."""
        if self.loop_steps < STEPS:
            return 0
        *_, before, after = self._results_after.values()
        growth = sum(block.size for block in after) - sum(block.size for block in before)
        if self.loop_steps == STEPS:
            return growth
        # Batches can differ in size, and a first step can fill a cache. Neither does both of these.
        return min(growth, sum(block.size for block in before & after))

    def figures(self) -> dict[str, Any]:
        if self._stepped:
            self.end_step(self._work_at_update)
        if not self.steps:
            census.label_weights()
        if "trl" in sys.modules and "triton" not in sys.modules:
            self.not_rehearsed.add("TRL's Triton kernels, which need less memory. Install triton here to have them")
        if self.has_cut_loop:
            unseen = "" if LEDGER.peaks["evaluation"] else ". No evaluation was seen"
            self.not_rehearsed.add(f"what the loop does only after its first {self.steps} steps{unseen}")
        needed, reserved = self._allocator_bytes()
        return {
            "steps": self.steps,
            "peak_bytes": LEDGER.peak,
            "least_reserved_bytes": needed,
            "reserved_bytes": reserved,
            "parts": LEDGER.parts_at_peak(),
            "peaks": LEDGER.peaks,
            "most_activation_bytes": LEDGER.most_activations(),
            "peak_at": {"phase": LEDGER.peak_phase, **LEDGER.peak_place._asdict(), "node": LEDGER.peak_node},
            "host_bytes": LEDGER.host_peak,
            "host_training_bytes": max(LEDGER.host_training_peak, self._host_after_set_up),
            "model": self.model._asdict() if self.model else None,
            "work": self._step_work,
            "settings": self.settings,
            "shapes": self.shapes,
            "pile": self.pile,
            "made_up": list(MADE_UP),
            "not_rehearsed": sorted(self.not_rehearsed),
        }

    def _allocator_bytes(self) -> tuple[int, int]:
        """Return the least that the allocator can make do with, and what it takes on this card."""
        room = self._brief["room_bytes"]
        settings = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
        if "expandable_segments:True" in settings.replace(" ", ""):
            mapped = most_mapped(LEDGER.events)
            return mapped, mapped
        reserved = most_reserved(LEDGER.events, room)
        if reserved > room:
            return reserved, reserved
        return min(reserved, most_reserved(LEDGER.events, LEDGER.peak)), reserved


def _collect_garbage(module: Any, *_: Any) -> None:
    """Turn the garbage collector back on, since tensors in cycles count until it finds them, as on a GPU."""
    if not gc.isenabled():
        census.UNLISTED_MODULES.add(module)
        gc.freeze()
        gc.enable()
