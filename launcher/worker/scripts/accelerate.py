"""Records the steps and losses of a plain loop over an `Accelerator`, unless the loop reports them itself."""

import functools
import os
from collections.abc import Callable
from typing import Any

from ..imports import Adaptation
from .link import Guard, Link
from .tensors import describe_model, innermost, is_finite
from .training import Training

_TITLE = "the Accelerator"
_LIMITS = (
    "This Accelerator loop has its steps and losses recorded, and no more. It is not made to save when it is stopped, "
    "its checkpoints are neither checked nor protected, and it has to find its own way back to them. For all that, "
    "have it report to $GPTLAUNCH_METRICS and load $GPTLAUNCH_RESUME."
)


def adaptations(link: Link) -> dict[str, Adaptation]:
    def follow(module: Any) -> None:
        with Guard(link, f"gptlaunch cannot follow {_TITLE}")():
            _Loop(link).attach(module)

    found: dict[str, Adaptation] = {
        "accelerate.accelerator": follow,
        "accelerate.commands.launch": _start_no_more_ranks,
    }
    if link.job["device"] == "cpu" and link.job["world_size"] > 1:
        found["accelerate.state"] = _keep_cpu_ranks_together
    return found


def _keep_cpu_ranks_together(module: Any) -> None:
    """Tell accelerate that the ranks are on a CPU. Otherwise it takes each one for a job of its own."""
    begin = module.PartialState.__init__

    @functools.wraps(begin)
    def begin_on_cpu(state: Any, cpu: bool = False, **named: Any) -> None:
        # DeepSpeed joins the ranks itself.
        uses_deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        begin(state, cpu or not uses_deepspeed, **named)

    module.PartialState.__init__ = begin_on_cpu


def _start_no_more_ranks(module: Any) -> None:
    """Make `accelerate launch` default to one process, not one for each GPU. A command such as `trl sft` calls it."""
    validate = module._validate_launch_command

    def validate_for_one(arguments: Any) -> Any:
        if arguments.num_processes is None and not (arguments.config_file or arguments.multi_gpu):
            arguments.num_processes = 1
        return validate(arguments)

    module._validate_launch_command = validate_for_one


class _Loop:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._training = Training(link, _TITLE, self._is_finite)
        self._accelerator: Any = None
        # A loop whose steps cannot be counted without guessing is left alone.
        self._is_in_doubt = False
        # A step is reported only as the next begins, by when a loop that reports by itself has done so.
        self._held: tuple[int, dict[str, float]] | None = None
        self._settings: dict[str, Any] | None = None
        self._rate: dict[str, float] = {}

    def attach(self, module: Any) -> None:
        self._after(module.Accelerator, "backward", self._note_loss)
        self._after(module.Accelerator, "load_state", self._find_step)
        self._after(module.Accelerator, "save_state", lambda *_, **__: self._report_held())
        self._after(module.AcceleratedOptimizer, "step", self._note_step)
        self._link.at_exit.append(self._end)

    def _after(self, owner: Any, name: str, action: Callable[..., None]) -> None:
        method = getattr(owner, name)

        @functools.wraps(method)
        def followed(*given: Any, **named: Any) -> Any:
            result = method(*given, **named)
            if not (self._link.is_following or self._is_in_doubt or self._training.steering.has_failed):
                with self._training.steering():
                    action(*given, **named)
            return result

        setattr(owner, name, followed)

    def _is_finite(self) -> bool:
        return self._accelerator is None or is_finite(self._accelerator._optimizers)

    def _give_up(self, why: str) -> None:
        self._is_in_doubt = True
        if not self._link.script_reports:
            self._link.warn(f"The steps of this Accelerator loop are not recorded, since {why}.")

    def _note_loss(self, accelerator: Any, loss: Any, **_: Any) -> None:
        self._report_held()
        if self._accelerator is not accelerator:
            self._training.join(accelerator.device, accelerator.num_processes)
            if len(accelerator._optimizers) != 1 or not accelerator._models:
                self._give_up("it has not prepared a model and just one optimizer")
                return
            self._accelerator, self._settings = accelerator, _settings_of(accelerator)
        # A loop that accumulates by hand has divided the loss itself.
        self._training.add_loss(loss, is_share=accelerator.gradient_accumulation_steps == 1)
        self._rate = {"lr": float(accelerator._optimizers[0].param_groups[0]["lr"])}
        if accelerator.distributed_type.value == "DEEPSPEED":
            # Under DeepSpeed, the backward pass has already made the step.
            self._note_step(accelerator._optimizers[0])

    def _note_step(self, optimizer: Any, *_: Any, **__: Any) -> None:
        accelerator, training = self._accelerator, self._training
        if not (accelerator and accelerator.sync_gradients and optimizer is accelerator._optimizers[0]):
            return
        # The optimizer does not count a step that overflowed, and its count is where a resumed loop goes on.
        step = training.step + (not optimizer.step_was_skipped)
        record = training.measure_step(step, {})[0]
        if not optimizer.step_was_skipped:
            self._held = (step, record | self._rate)

    def _report_held(self) -> None:
        held, self._held = self._held, None
        if not held or self._link.script_reports:
            return
        if self._settings:
            self._training.report_settings(self._settings)
            if self._link.is_first_rank:
                self._link.warn(_LIMITS)
            self._settings = None
        self._training.report(*held)
        if self._link.is_first_rank:
            self._training.fail_alone_if_diverged()

    def _find_step(self, accelerator: Any, *_: Any, **__: Any) -> None:
        if self._accelerator:
            # A load during training, say of the best weights, does not reset the step count.
            return
        counts = {model.global_steps for model in accelerator._models if hasattr(model, "global_steps")}
        if not counts:
            for optimizer in map(innermost, accelerator._optimizers):
                entries = (*optimizer.state.values(), *optimizer.param_groups)
                counts |= {int(one["step"]) for one in entries if "step" in one}
        if counts:
            self._training.begin(max(counts))
        elif accelerator._optimizers:
            self._give_up("its optimizer does not say how many steps the loaded state has made")

    def _end(self, has_completed: bool) -> None:
        self._report_held()
        if has_completed and self._link.is_first_rank and not self._link.script_reports:
            self._training.fail_alone_if_diverged(is_last=True)


def _settings_of(accelerator: Any) -> dict[str, Any]:
    kind = accelerator.distributed_type.value
    engine = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "NO": "one process"}.get(kind, "DDP")
    settings = {"trainer": "Accelerator", "engine": engine, **describe_model(accelerator._models[0])}
    # The loop may well cast by itself.
    del settings["precision"]
    if engine == "FSDP":
        del settings["parameters"], settings["trained_parameters"]
    if accelerator.mixed_precision not in (None, "no"):
        settings["precision"] = str(accelerator.mixed_precision)
    return settings
