"""Computes the metrics of a mixture of experts: the router loss, and how even the experts' load is."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.job.spec import Job
from launcher.worker.model.decoder import Decoder


def step_tally(job: Job, chunks: Sequence[Decoder], device: torch.device) -> Tensor:
    """Return the step's tallies as [layers, 1 + experts], with zeros for the layers of other stages."""
    tally = torch.zeros(job.layers, 1 + job.experts, device=device)
    for chunk in chunks:
        tally[chunk.layers.start : chunk.layers.stop] = chunk.tally
    return tally


def routing_metrics(job: Job, tallies: list[Tensor]) -> list[dict[str, float]]:
    """Return each step's routing metrics over its whole batch. Every rank must call this."""
    total = torch.stack(tallies)
    dist.all_reduce(total)
    losses = total[:, :, 0].mean(1) / (job.accum * job.layout.ranks_per_stage)
    counts = total[:, :, 1:].flatten(1)
    loads = counts / counts.mean(1, keepdim=True)
    steps = torch.stack([losses, loads.amax(1), loads.amin(1)], 1).tolist()
    return [{"router_loss": loss, "expert_load_max": most, "expert_load_min": least} for loss, most, least in steps]
