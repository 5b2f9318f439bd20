"""Counts the steps in a row that are not finite, for the built-in trainer and for a script."""

import math

_ADVICE = "Lower the learning rate, lengthen the warm-up, or look for a bad sample."
NON_FINITE_STEPS = 3
# This many overflows halve any loss scale down to 1.
FP16_OVERFLOWS = 200


class Divergence:
    def __init__(self, *, scales_loss: bool) -> None:
        # DeepSpeed skips a step that overflows at any precision, and would go on to the end without learning.
        self._most_overflows = FP16_OVERFLOWS if scales_loss else NON_FINITE_STEPS
        # The last steps in a row whose loss was not finite, and those whose gradients were not.
        self._bad_losses: list[int] = []
        self._overflows: list[int] = []
        self._loss = 0.0

    @property
    def bad_losses(self) -> int:
        return len(self._bad_losses)

    def note_loss(self, step: int, loss: float) -> None:
        self._loss = loss
        self._bad_losses = _streak(self._bad_losses, step, goes_on=not math.isfinite(loss))

    def note_gradients(self, step: int, *, are_finite: bool) -> None:
        self._overflows = _streak(self._overflows, step, goes_on=not are_finite)

    def finding(self, *, is_last: bool = False) -> str | None:
        """Return a sentence that says how the training has diverged, or None if it has not."""
        if len(self._bad_losses) >= (1 if is_last else NON_FINITE_STEPS):
            return f"The loss has been {self._loss} since step {self._bad_losses[0]}."
        if len(self._overflows) >= self._most_overflows:
            return f"The gradients have not been finite since step {self._overflows[0]}."
        return None


def _streak(steps: list[int], step: int, *, goes_on: bool) -> list[int]:
    if not goes_on:
        return []
    return steps if step in steps[-1:] else [*steps, step]


def describe_bad_state(step: int) -> str:
    return f"After step {step}, the weights or the optimizer's state are no longer finite."


def describe_scripts_divergence(finding: str) -> str:
    return f"{finding} {_ADVICE}"


def is_scripts_divergence(message: str) -> bool:
    return message.endswith(_ADVICE)
