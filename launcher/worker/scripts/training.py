"""Follows one training of a script, in any library: its reports, its saves, and the ranks' agreement to stop."""

import contextlib
import math
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...divergence import Divergence, describe_bad_state, describe_scripts_divergence
from ...save_interval import SaveInterval
from ...store.scripts.continuation import obstacle_to_loading
from ...store.scripts.demands import demands_in, describe_contradiction
from ...store.scripts.seals import Seal, portable
from ...store.scripts.trainings import TrainingRecord, Trainings
from .children import announce_training
from .link import Guard, Link, is_trial
from .marks import checksum, mark, mark_of_model, mark_of_samples, mark_of_site, mark_of_weights
from .peers import Peers
from .sealer import SaveRequest, Sealer
from .stopping import STOP_SIGNALS, Overdue, Stopped, signals

_LONGEST_PATIENCE_S = 5.0
_MOST_HARMLESS_LOSSES = 20


class Training:
    def __init__(self, link: Link, library: str, is_finite: Callable[[], bool]) -> None:
        """Take `is_finite`, which says whether this rank's weights and optimizer state are finite."""
        self._link, self._library, self._is_finite = link, library, is_finite
        # Measuring and steering have separate guards, since a rank that cannot measure must still join the agreement.
        self.measuring = Guard(link, f"gptlaunch cannot follow all of {library}'s metrics")
        self.steering = Guard(link, f"gptlaunch cannot follow {library}, so it will neither report steps nor save")
        self.resuming = Guard(link, f"gptlaunch cannot follow {library}", guards_resume=True)
        self.peers = Peers(None, 1)
        self.sealer = Sealer(link, library)
        self.record = TrainingRecord(0, {}, steps_before=0)
        self.resumes: Seal | None = None
        # Whether the run has been past this training before, and already has its steps.
        self.is_repeated = False
        self.step = self.stop_signal = 0
        # Whether nobody asked for the save that is due. Only the newest such saves are kept, apart from the script's.
        self.is_routine = False
        self._divergence = Divergence(scales_loss=True)
        self._losses: list[Any] = []
        self._are_shares, self._skips_bad_steps = True, False
        self._tokens = 0.0
        self._saved_at = self._step_began_at = time.perf_counter()

    def join(self, device: Any, ranks: int, fix: str = "Launch fewer.") -> None:
        """Connect to the other ranks. Fail with the advice `fix` if the library has not joined all of them."""
        launched = int(os.environ["WORLD_SIZE"])
        if ranks != launched:
            self._link.fail(f"Of {launched} ranks the script joins {ranks}, so they would not train together. {fix}")
        self.peers = Peers(device, ranks)

    def identify(self, model: Any, folder: str | None, data: Any, settings: Any) -> None:
        """Find which of the run's trainings this is, and what it resumes from. Every rank must call this."""
        link, found = self._link, None
        if link.keeps_records:
            with link.own_work(), link.failing_on_errors():
                marks = {
                    "model": mark(lambda: mark_of_model(model)),
                    "site": mark(mark_of_site),
                    "folder": folder and portable(Path(os.path.abspath(folder)), link.folder),
                    "data": mark(lambda: len(data)),
                    "samples": mark(lambda: mark_of_samples(data)),
                    "settings": checksum(settings),
                    "weights": mark(lambda: mark_of_weights(model)),
                    "job": checksum([link.job["args"], link.job["inputs"].get("demands")]),
                }
                found = self._find(marks)
        if found := self.peers.from_first(found):
            self.record, self.resumes, self.is_repeated = found
        else:
            # When `launch.sh` is run by hand beside a live job, no rank keeps records.
            self.resumes, self.is_repeated = None, False

    def _find(self, marks: dict[str, Any]) -> tuple[TrainingRecord, Seal | None, bool]:
        checkpoints = self._link.checkpoints
        attempt = str(checkpoints.recovered.stat().st_mtime_ns)
        record, changed = Trainings(checkpoints).begin(marks, attempt)
        resumes, newest = checkpoints.newest(record.number), checkpoints.newest()
        if resumes:
            # The script may have cleared its folder as it began.
            checkpoints.spare(resumes).restore()
        if resumes and "data" in changed:
            self._link.warn("The data has another length than the checkpoint's, so samples may repeat or be skipped.")
        return record, resumes, bool(newest and newest.training > record.number)

    @property
    def steps_before(self) -> int:
        return self.record.steps_before or 0

    @property
    def facts_resumed(self) -> Mapping[str, Any]:
        return self.resumes.facts if self.resumes else {}

    def is_over_at(self, step: int) -> bool:
        """Return whether the training has ended at this step before, and must not be taken further."""
        return bool(self.resumes and self.record.is_final and step >= self.record.steps)

    def require_loadable(self, **now: Any) -> None:
        if self.resumes and "engine" in self.resumes.facts:
            if "global_batch" in self.demands:
                now["global_batch"] = self.demands["global_batch"]
            if obstacle := obstacle_to_loading(self.resumes, {"ranks": self.peers.count, **now}):
                self._link.fail(obstacle)

    @property
    def demands(self) -> Mapping[str, Any]:
        return demands_in(self._link.job)

    def claim(self, folders: Iterable[Any]) -> None:
        """Claim the folders that the training saves into. Every rank must call this, before any writes there."""
        if self._link.keeps_records:
            with self._link.own_work(), self._link.failing_on_errors():
                for folder in folders:
                    self._link.checkpoints.claim(Path(os.path.abspath(folder)))
        self.peers.sum({})

    @property
    def folder_aside(self) -> str | None:
        """Return another folder to save in, if the usual one holds checkpoints that new ones would push out."""
        if is_trial():
            return str(self._link.folder / "model")
        if self.is_repeated:
            return str(self._link.checkpoint_folder / f"training-{self.record.number}")
        return None

    @property
    def routine_folder(self) -> Path:
        return self._link.checkpoint_folder / f"timed-{self.record.number}"

    def hold_signals(self, numbers: list[int]) -> None:
        if self._link.job["save"]:
            signals.hold(numbers)
        with self._link.own_work():
            announce_training()

    def begin(self, step: int) -> None:
        self.step = step
        self.restart_clock()

    def report_settings(self, settings: dict[str, Any], as_asked: Mapping[str, Any] | None = None) -> None:
        """Check the settings against the job, and report them.

        `as_asked` has the script's own values of those that we have changed to keep the global batch.
        """
        # A later stage may well have other settings.
        if self.record.number == 0:
            judged, is_hugging_face = {**settings, **(as_asked or {})}, self._library == "the Trainer"
            if contradiction := describe_contradiction(self._link.job, judged, is_hugging_face=is_hugging_face):
                self._link.fail(contradiction)
        self._divergence = Divergence(scales_loss=settings.get("precision", "fp16") == "fp16")
        self._skips_bad_steps = settings.get("engine") == "DeepSpeed" or settings.get("precision") == "fp16"
        if "steps" in settings:
            settings["steps"] += self.steps_before
        if not self.is_repeated:
            self._link.report({"settings": settings, "$followed": True})

    def restart_clock(self) -> None:
        self._step_began_at = time.perf_counter()

    def add_loss(self, loss: Any, *, is_share: bool = True) -> None:
        """Add a micro-batch's loss tensor. Shares add up to the step's loss, and other losses are averaged."""
        self._losses.append(loss.detach().double().mean())
        self._are_shares = is_share

    def add_tokens(self, batch: Any, share: float = 1.0) -> None:
        if isinstance(batch, Mapping) and hasattr(batch.get("input_ids"), "numel"):
            self._tokens += share * batch["input_ids"].numel()

    def end_step(self, step: int, numbers: dict[str, float], *, was_skipped: bool = False) -> bool:
        """Report a step, and return whether a checkpoint is due. Every rank calls it and gets the same answer."""
        every = SaveInterval.of(self._link.job["save_every"])
        is_late = every.is_due_after(time.perf_counter() - self._saved_at)
        record, total = self.measure_step(step, {"late": is_late, "skipped": was_skipped})
        self.report(step, record | numbers)
        self._divergence.note_gradients(self.steps_before + step, are_finite=not total["skipped"])
        self.fail_if_diverged()
        self.stop_signal = _first_signal(total)
        self.is_routine = bool(total["late"] and not self.stop_signal and self._link.saves_by_default)
        return bool(self.stop_signal or total["late"] or every.is_due_at(step))

    def measure_step(self, step: int, flags: dict[str, float]) -> tuple[dict[str, float], dict[str, float]]:
        """Return the step's metrics, and the flags' sums over the ranks. That is a step's one extra message."""
        self.step = step
        # A sum in which each rank has a place of its own also gives the largest.
        peaks = [f"peak {rank}" for rank in range(self.peers.count)]
        losses, self._losses = self._losses, []
        count = min(1, len(losses)) if self._are_shares else len(losses)
        own = {"losses": count, "tokens": self._tokens, **flags, **_own_signals(), **dict.fromkeys(peaks, 0)}
        with self.measuring():
            own[peaks[self.peers.rank]] = self._peak_memory()
        total = self.peers.sum(own, sum(losses[1:], losses[0]) if losses else None)
        self._tokens = 0.0

        seconds = time.perf_counter() - self._step_began_at
        record = {}
        if total["losses"]:
            record["loss"] = total["loss"] / total["losses"]
            is_bad = not math.isfinite(record["loss"])
            if is_bad:
                # The step is bad only if no rank has a micro-batch with a finite loss.
                is_bad = not self.peers.sum({"good": any(loss.isfinite() for loss in losses)})["good"]
            self._divergence.note_loss(self.steps_before + step, record["loss"] if is_bad else 0.0)
        record |= {"step_time_s": seconds, "peak_memory_bytes": int(max(total[name] for name in peaks))}
        if total["tokens"]:
            record["tokens_per_s"] = total["tokens"] / seconds
        self.restart_clock()
        return record, total

    def _peak_memory(self) -> int:
        if self.peers.device.type == "cuda":
            return int(sys.modules["torch"].cuda.max_memory_allocated(self.peers.device))
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def report(self, step: int, numbers: Mapping[str, Any]) -> None:
        if numbers and not self.is_repeated:
            self._link.report({"step": self.steps_before + step, **numbers, "$followed": True})

    def fail_if_diverged(self, *, is_last: bool = False) -> None:
        """End the job if the training has diverged. Every rank must call this."""
        if not (is_last or self._divergence.finding()):
            return
        has_flaw = bool(self.peers.sum({"flawed": self._has_flaw()})["flawed"])
        if finding := self._finding(has_flaw=has_flaw, is_last=is_last):
            self._diverged(finding)

    def fail_alone_if_diverged(self, *, is_last: bool = False) -> None:
        if is_last or self._divergence.finding():
            finding = self._finding(has_flaw=self._has_flaw(), is_last=is_last)
            if finding:
                self._link.fail(describe_scripts_divergence(finding))

    def _finding(self, *, has_flaw: bool, is_last: bool) -> str | None:
        # DeepSpeed and a loss scale skip such steps, so there the state stays finite.
        if has_flaw or self._skips_bad_steps:
            finding = self._divergence.finding(is_last=is_last or has_flaw)
            if finding:
                return finding
            return describe_bad_state(self.steps_before + self.step) if has_flaw else None
        # A batch whose labels are all masked has a loss that is not finite, and does no harm.
        if not is_last and 0 < self._divergence.bad_losses < _MOST_HARMLESS_LOSSES:
            return None
        return self._divergence.finding()

    def _has_flaw(self) -> bool:
        with Guard(self._link, f"gptlaunch cannot check that {self._library}'s state is finite")():
            return not self._is_finite()
        return False

    def _diverged(self, finding: str) -> None:
        # No rank may end the job before rank 0 has secured the last good step and reported the diverged steps.
        self.sealer.finish_tidying()
        self.peers.sum({})
        self._link.fail(describe_scripts_divergence(finding))

    def save(self, saving: SaveRequest) -> bool:
        """Have the library write a checkpoint, and seal it. Every rank calls it. Return whether it now counts."""
        link, step = self._link, self.steps_before + saving.step
        self.sealer.finish_tidying()
        # Restart the interval now, so that a failed save is not tried again at every step.
        self._saved_at = time.perf_counter()
        failure = Guard(link, f"gptlaunch could not have {self._library} save a checkpoint")
        guard = failure if saving.is_routine else contextlib.nullcontext
        draft = None
        has_flaw = self._has_flaw()
        with link.own_work(), link.spending("saving"):
            if link.keeps_records:
                with guard(), link.failing_on_refusal():
                    draft = self.sealer.begin(
                        saving, self.record.number, step, self.peers.count, has_bad_loss=self._divergence.bad_losses > 0
                    )
            total = self.peers.sum({"flawed": has_flaw, "failed": failure.has_failed})
            if total["flawed"]:
                self._diverged(describe_bad_state(step))
            if not total["failed"]:
                with guard():
                    saving.write()
                total = self.peers.sum({"failed": failure.has_failed})
            with guard():
                if draft:
                    self.sealer.conclude(draft, has_failed=bool(total["failed"]))
        self._saved_at = time.perf_counter()
        self.restart_clock()
        return not total["failed"]

    def agree_on_stop(self) -> bool:
        """Return whether any rank has got a stop signal. Every rank calls it, between batches of an evaluation."""
        self.stop_signal = self.stop_signal or _first_signal(self.peers.sum(_own_signals()))
        return bool(self.stop_signal)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Leave the block, with `stop_signal` set, if it gives the ranks no chance to agree on a stop."""
        grace = self._link.job["grace"]
        # A rank that is interrupted while another waits for it cannot save, so several ranks are given longer.
        patience = grace / 2 if self.peers.count > 1 else min(grace / 4, _LONGEST_PATIENCE_S)
        try:
            with self._link.spending("validating"), signals.interrupting(patience):
                yield
        except Overdue:
            self.peers.meet("overdue")
            self.agree_on_stop()

    def stop_if_asked(self) -> None:
        if self.stop_signal:
            self.sealer.finish_tidying()
            signals.stopped_by = self.stop_signal
            raise Stopped(self.stop_signal)

    def end(self, model: Any, *, has_ended: bool, has_stopped_early: bool) -> None:
        self.sealer.finish_tidying()
        if self._link.keeps_records and self.record.marks:
            # If the disk is full, the only harm is that the training counts as unfinished.
            with self._link.own_work(), contextlib.suppress(OSError):
                result = mark(lambda: mark_of_weights(model)) if has_ended else None
                ending = {"has_ended": has_ended, "has_stopped_early": has_ended and has_stopped_early}
                Trainings(self._link.checkpoints).end(self.record.number, self.step, result, **ending)


def _own_signals() -> dict[str, float]:
    return {number.name: number in signals.received for number in STOP_SIGNALS}


def _first_signal(total: Mapping[str, float]) -> int:
    return next((number for number in STOP_SIGNALS if total[number.name]), 0)


def length_of(data: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(data)
    return None


def numbers_in(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers among the values that a library logs."""
    numbers = {}
    for name, value in values.items():
        if isinstance(value, int) and not isinstance(value, bool):
            numbers[name] = float(value) if abs(value) >= 2**63 else value
        elif isinstance(value, float) or getattr(value, "ndim", None) == 0:
            numbers[name] = float(value)
    return numbers
