"""Turns steps into lines of `metrics.jsonl`. Reading their values is the loop's only wait for a GPU."""

import json
import math
import os
import resource
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.job.problems import Failure
from launcher.job.spec import Job
from launcher.store.run_folder import RunFolder
from launcher.worker.ranks import Ranks
from launcher.worker.trackers import Trackers

NON_FINITE_STEPS = 3


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def mean_over_replicas(losses: list[Tensor], ranks: Ranks) -> list[float]:
    total = torch.stack([loss.reshape(()).float() for loss in losses])
    if not ranks.is_last_stage:
        total.zero_()
    dist.all_reduce(total)
    return (total / (ranks.job.dp * ranks.job.mp)).tolist()


class Recorder:
    def __init__(self, job: Job, ranks: Ranks, folder: RunFolder, after_step: int) -> None:
        self._job, self._ranks, self._folder = job, ranks, folder
        self._pending: list[tuple[int, float, Tensor, Tensor | float]] = []
        self.non_finite_streak = 0
        if ranks.rank == 0:
            # Steps after the checkpoint are about to be run, and recorded, again.
            size = folder.metrics_size_through(after_step)
            folder.metrics.touch()
            os.truncate(folder.metrics, size)
            folder.announce("started", step=after_step, metrics_offset=size)
        self._trackers = Trackers(job, folder, after_step) if ranks.rank == 0 else None
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.perf_counter()

    def add(self, step: int, rate: float, loss: Tensor, norm: Tensor | float) -> None:
        self._pending.append((step, rate, loss, norm))

    def collect(self, peak_bytes: int) -> list[dict[str, Any]]:
        """The steps since the last call. They share their mean time, as no step alone was waited for."""
        job, pending, self._pending = self._job, self._pending, []
        losses = mean_over_replicas([loss for _, _, loss, _ in pending], self._ranks)
        seconds = (time.perf_counter() - self._since) / len(pending)
        return [
            {
                "step": step,
                "loss": loss,
                "lr": rate,
                # DeepSpeed reports a norm that overflowed as -1.
                "grad_norm": float(norm) if norm >= 0 else math.inf,
                "step_time_s": seconds,
                "tokens_per_s": job.global_batch * job.seq / seconds,
                "tflops": job.flops_per_step / job.world_size / seconds / 1e12,
                "peak_memory_bytes": peak_bytes,
            }
            for (step, rate, _, norm), loss in zip(pending, losses, strict=True)
        ]

    def write(self, records: list[dict[str, Any]]) -> None:
        if self._trackers:
            # JSON has no NaN or infinity.
            lines = [json.dumps({k: v if math.isfinite(v) else None for k, v in r.items()}) + "\n" for r in records]
            with self._folder.metrics.open("a") as file:
                file.writelines(lines)
            print(*lines, sep="", end="", flush=True)
            self._trackers.log(records)
        for record in records:
            self.non_finite_streak = 0 if math.isfinite(record["loss"]) else self.non_finite_streak + 1
            if self.non_finite_streak >= (1 if record["step"] == self._job.steps else NON_FINITE_STEPS):
                # No rank may end the job before rank 0 has written the steps that explain it.
                self.close(has_failed=True)
                self._ranks.largest(0)
                raise Failure(
                    f"The loss has been {record['loss']} since step {record['step'] - self.non_finite_streak + 1}. "
                    f"Lower --lr {self._job.lr:g}, lengthen the warm-up, or train in bf16 rather than fp16."
                )

    def close(self, has_failed: bool = False) -> None:
        if self._trackers:
            self._trackers.close(has_failed)
