"""Warns of a rank that is steadily slower than the rest.

Every rank's step takes as long as the slowest one's, so each times two things in which it waits for no other replica:
getting its batch, and one block's forward pass.
"""

import contextlib
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from launcher.job.hosts import name_some
from launcher.store.run.events import Warned
from launcher.store.run.folder import RunFolder
from launcher.worker.ranks import Ranks

WINDOW_STEPS = 20
_SLOWER = 1.3
# A delay per step below either of these is not worth a warning.
_LEAST_SHARE = 0.1
_LEAST_S = 0.02


class Times(NamedTuple):
    """Holds the times that nine steps in ten took at least on a rank, so that a passing hitch does not count."""

    host: str
    batch_s: float
    block_s: float


def slow_ranks(times: Sequence[Times], block_passes: float, step_s: float) -> dict[int, float]:
    """Return the seconds that each slow rank adds to a step.

    `block_passes` is a rank's work in a step, in forward passes of one block.
    """
    own_s = [rank.batch_s + block_passes * rank.block_s for rank in times]
    usual_batch_s = statistics.median_low(rank.batch_s for rank in times)
    usual_block_s = statistics.median_low(rank.block_s for rank in times)
    usual_s = usual_batch_s + block_passes * usual_block_s
    slow = {}
    for rank, own in enumerate(times):
        stands_out = own.batch_s > _SLOWER * usual_batch_s + _LEAST_S or own.block_s > _SLOWER * usual_block_s
        if stands_out and own_s[rank] - usual_s >= max(_LEAST_S, _LEAST_SHARE * step_s):
            slow[rank] = min(own_s[rank] - usual_s, step_s)
    return slow


def _low(seconds: list[float]) -> float:
    return sorted(seconds)[len(seconds) // 10] if seconds else 0.0


class StragglerWatch:
    def __init__(self, ranks: Ranks, folder: RunFolder) -> None:
        self._ranks, self._folder = ranks, folder
        self._batch_s: list[float] = []
        self._block_s: list[float] = []
        self._events: list[tuple[Any, Any]] = []
        self._step_s: list[float] = []
        self._began_at = 0.0
        self._warned_of: set[int] = set()

    @contextlib.contextmanager
    def getting_batch(self) -> Iterator[None]:
        self._began_at = time.perf_counter()
        yield
        self._batch_s.append(time.perf_counter() - self._began_at)

    @contextlib.contextmanager
    def running_block(self) -> Iterator[None]:
        if self._ranks.device.type == "cpu":
            began_at = time.perf_counter()
            yield
            self._block_s.append(time.perf_counter() - began_at)
            return
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._events.append((start, end))

    def end_step(self) -> None:
        self._step_s.append(time.perf_counter() - self._began_at)
        if len(self._step_s) < WINDOW_STEPS:
            return
        # Skip unfinished events, so as not to wait for the GPU.
        self._block_s += [start.elapsed_time(end) / 1000 for start, end in self._events if end.query()]
        host = os.environ.get("GPTLAUNCH_HOST") or os.uname().nodename
        if times := self._ranks.gather(Times(host, _low(self._batch_s), _low(self._block_s))):
            self._warn(times, statistics.mean(self._step_s))
        self._batch_s, self._block_s, self._events, self._step_s = [], [], [], []

    def _warn(self, times: list[Times], step_s: float) -> None:
        job = self._ranks.job
        # A backward pass is twice a forward pass.
        slow = slow_ranks(times, 3 * job.accum * job.model_spec.layers / job.pp, step_s)
        if slow.keys() <= self._warned_of:
            return
        self._warned_of.update(slow)
        hosts = name_some(list(dict.fromkeys(times[rank].host for rank in slow)))
        subject = f"Ranks {name_some(list(map(str, slow)))} on {hosts} have"
        if len(slow) == 1:
            subject = f"Rank {next(iter(slow))} on {hosts} has"
        text = (
            f"{subject} been slower than the rest for {WINDOW_STEPS} steps, by about {max(slow.values()):.2f} s in a "
            f"step of {step_s:.2f} s. Look there for a throttled GPU, another process, or slow storage."
        )
        self._folder.messages.announce(Warned(text))
