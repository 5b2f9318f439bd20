"""Carries small tensors between the rehearsed ranks of a pipeline, whose stages tell each other their shapes."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import torch
from torch import Tensor

from .values import is_hollow, spoil

_POLL_S = 0.002


class Mailbox:
    def __init__(self, folder: Path, rank: int, rehearsed: Collection[int]) -> None:
        self._folder, self._rank = folder, rank
        self._others = set(rehearsed) - {rank}
        self._counts: Counter[tuple[str, int]] = Counter()

    def is_rehearsed(self, rank: int) -> bool:
        return rank in self._others

    def _next_file(self, topic: str, sender: int) -> Path:
        self._counts[topic, sender] += 1
        return self._folder / f"message-{topic}-from-{sender}-{self._counts[topic, sender]}"

    def post(self, topic: str, tensor: Tensor, receivers: Iterable[int]) -> None:
        if self._others.isdisjoint(receivers):
            return
        file = self._next_file(topic, self._rank)
        draft = file.with_suffix(".part")
        if tensor.is_floating_point() or is_hollow(tensor):
            draft.touch()
        else:
            draft.write_bytes(bytes(tensor.cpu().reshape(-1).view(torch.uint8).tolist()))
        draft.replace(file)

    def expect(self, topic: str, sender: int) -> Callable[[Tensor], None]:
        """Return the function that waits for the sender's next message, and writes it into a tensor."""
        if sender not in self._others:
            return spoil
        return functools.partial(_collect, self._next_file(topic, sender))


def _collect(file: Path, tensor: Tensor) -> None:
    # Floats carry no values, so nothing is gained by waiting for them.
    while not (tensor.is_floating_point() or file.exists()):
        time.sleep(_POLL_S)
    if not tensor.is_floating_point() and (content := file.read_bytes()):
        tensor.copy_(torch.frombuffer(bytearray(content), dtype=tensor.dtype).view(tensor.shape))
    else:
        spoil(tensor)
