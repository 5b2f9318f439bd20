"""Adds up the gradients of 16-bit weights in fp32, where a framework would add each micro-batch's in 16 bits."""

from collections.abc import Iterable

from torch import Tensor


def sum_in_fp32(parameters: Iterable[Tensor], micro_batches: int) -> None:
    """Take each gradient away until the last micro-batch, and then put the sum in its place.

    Call it before the framework registers its own hooks, which must see the sum.
    """
    if micro_batches > 1:
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(_Sum(micro_batches).take)


class _Sum:
    def __init__(self, micro_batches: int) -> None:
        self._micro_batches = micro_batches
        self._taken = 0
        self._total: Tensor | None = None

    def take(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        assert gradient is not None
        total = gradient.float() if self._total is None else self._total.add_(gradient)
        self._taken = (self._taken + 1) % self._micro_batches
        if self._taken:
            self._total, parameter.grad = total, None
        else:
            gradient.copy_(total)
            self._total = None
