"""One training of a script, whichever library runs it: its reports, and the ranks' agreement to save and stop."""

import os
import resource
import sys
import time
from collections.abc import Mapping
from typing import Any

from .link import Guard, Link
from .stopping import STOP_SIGNALS, Stopped, signals

# The second is there to go back to if the newest is damaged.
KEPT_ROUTINE_SAVES = 2
_PRECISIONS = {"torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float32": "fp32", "torch.float64": "fp64"}


class Training:
    def __init__(self, link: Link, library: str) -> None:
        self._link = link
        self._number = link.trainings_begun
        link.trainings_begun += 1
        self._steps_before = link.steps_before
        saved = link.checkpoints.get(self._number)
        self.resume_from: str | None = saved.path if saved else None
        # Two guards, since a rank that cannot measure must still take part in the agreement.
        self.measuring = Guard(link, f"gptlaunch cannot follow all of {library}'s metrics")
        self.steering = Guard(link, f"gptlaunch cannot follow {library}, so it will neither report steps nor save")
        self.stop_signal = 0
        # The save that is due is one that nobody asked for. Only the newest of those are kept, apart from the script's.
        self.is_routine = False
        self._device: Any = None
        self._ranks = 1
        self._peak_names: list[str] = []
        self._loss: Any = None
        self._losses = 0
        self._tokens = 0.0
        self._saved_at = self._step_began_at = time.perf_counter()

    @property
    def is_repeated(self) -> bool:
        """The run has been past this training before, and has its steps."""
        return any(number > self._number for number in self._link.checkpoints)

    @property
    def folder_aside(self) -> str | None:
        """Where it has to save, if its usual place holds checkpoints that its own would rotate away."""
        if self._link.is_trial:
            return str(self._link.folder / "model")
        if self.is_repeated:
            return str(self._link.checkpoint_folder / f"training-{self._number}")
        return None

    @property
    def routine_folder(self) -> str:
        return str(self._link.checkpoint_folder / f"timed-{self._number}")

    def hold_signals(self, numbers: list[int]) -> None:
        if self._link.job["save"]:
            signals.hold(numbers)

    def begin(self, device: Any, ranks: int, step: int, fix: str = "Launch fewer.") -> None:
        """`fix` is for when the library has not joined all the ranks."""
        self._device, self._ranks = device, ranks
        self._peak_names = [f"peak {rank}" for rank in range(ranks)]
        self._link.steps_before = self._steps_before + step
        launched = int(os.environ["WORLD_SIZE"])
        if ranks != launched:
            self._link.warn(f"Of {launched} ranks the script joins {ranks}, and the others repeat the work. {fix}")
        self.restart_clock()

    def report_settings(self, settings: dict[str, Any]) -> None:
        if "steps" in settings:
            settings["steps"] += self._steps_before
        if not self.is_repeated:
            self._link.report({"settings": settings})

    def restart_clock(self) -> None:
        self._step_began_at = time.perf_counter()

    def add_loss(self, loss: Any, *, is_share: bool = True) -> None:
        """A micro-batch's, as a tensor. Shares add up to the step's loss, and other losses are averaged."""
        own = loss.detach().double().mean()
        self._loss = own if self._loss is None else self._loss + own
        self._losses = 1 if is_share else self._losses + 1

    def add_tokens(self, batch: Any, share: float = 1.0) -> None:
        if isinstance(batch, Mapping) and hasattr(batch.get("input_ids"), "numel"):
            self._tokens += share * batch["input_ids"].numel()

    def end_step(self, step: int, numbers: dict[str, float]) -> bool:
        """Every rank calls it. True, on all of them, if a checkpoint is due."""
        self._link.steps_before = self._steps_before + step
        every = self._link.job["save_every"]
        is_late = isinstance(every, str) and 0 < _seconds(every) <= time.perf_counter() - self._saved_at
        own = {"losses": self._losses, "tokens": self._tokens, "late": is_late}
        own |= {number.name: number in signals.received for number in STOP_SIGNALS}
        # A sum in which each rank has a place of its own also gives the largest.
        own |= dict.fromkeys(self._peak_names, 0)
        with self.measuring():
            own[self._peak_names[int(os.environ["RANK"]) % self._ranks]] = self._peak_memory()
        total = self._sum(own)
        self._loss, self._losses, self._tokens = None, 0, 0.0

        seconds = time.perf_counter() - self._step_began_at
        record = {"loss": total["loss"] / total["losses"]} if total["losses"] else {}
        peak = max(total[name] for name in self._peak_names)
        record |= {**numbers, "step_time_s": seconds, "peak_memory_bytes": int(peak)}
        if total["tokens"]:
            record["tokens_per_s"] = total["tokens"] / seconds
        self.report(step, record)
        self.restart_clock()
        self.stop_signal = next((number for number in STOP_SIGNALS if total[number.name]), 0)
        self.is_routine = bool(total["late"] and not self.stop_signal and self._link.saves_by_default)
        is_due = isinstance(every, int) and every > 0 and step % every == 0
        return bool(self.stop_signal or total["late"] or is_due)

    def _sum(self, values: dict[str, float]) -> dict[str, float]:
        """The loss and the values, each summed over the ranks in a step's one extra message."""
        torch = sys.modules["torch"]
        own = torch.tensor([0.0, *values.values()], dtype=torch.float64, device=self._device)
        if self._loss is not None:
            own[0] = self._loss
        if self._ranks > 1:
            torch.distributed.all_reduce(own)
        return dict(zip(("loss", *values), own.tolist(), strict=True))

    def _peak_memory(self) -> int:
        if self._device.type == "cuda":
            return int(sys.modules["torch"].cuda.max_memory_allocated(self._device))
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def report(self, step: int, numbers: Mapping[str, Any]) -> None:
        if numbers and not self.is_repeated:
            self._link.report({"step": self._steps_before + step, **numbers})

    def note_checkpoint(self, step: int, path: str, *, is_whole: bool = False, has_failed: bool = False) -> None:
        """Every rank calls it, once it has written its part. `is_whole` if they have waited for one another."""
        self.restart_save_clock()
        if not is_whole and self._sum({"failed": has_failed})["failed"]:
            return
        path = os.path.abspath(path)
        # A training may overwrite what another has saved.
        self._link.checkpoints = {key: old for key, old in self._link.checkpoints.items() if old.path != path}
        self._link.report({"step": self._steps_before + step, "checkpoint": path, "training": self._number})
        self.restart_clock()

    def restart_save_clock(self) -> None:
        self._saved_at = time.perf_counter()

    def stop_if_asked(self) -> None:
        if self.stop_signal:
            raise Stopped(self.stop_signal)


def _seconds(text: str) -> float:
    return float(text.removesuffix("s"))


def numbers_in(values: Mapping[str, Any]) -> dict[str, float]:
    """Of whatever a library logs."""
    numbers = {}
    for name, value in values.items():
        if isinstance(value, int) and not isinstance(value, bool):
            numbers[name] = float(value) if abs(value) >= 2**63 else value
        elif isinstance(value, float) or getattr(value, "ndim", None) == 0:
            numbers[name] = float(value)
    return numbers


def describe_model(model: Any) -> dict[str, Any]:
    """`precision` is that of the weights."""
    # ZeRO 3 leaves a parameter empty, and notes its size.
    sizes = [(getattr(weight, "ds_numel", weight.numel()), weight) for weight in model.parameters()]
    return {
        "parameters": sum(size for size, _ in sizes),
        "trained_parameters": sum(size for size, weight in sizes if weight.requires_grad),
        "precision": _PRECISIONS.get(str(max(sizes, key=lambda pair: pair[0])[1].dtype), "quantized"),
    }
