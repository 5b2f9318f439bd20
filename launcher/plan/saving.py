"""Sizes the host memory in which a rank's part of a checkpoint waits while it is written."""

from launcher.job.spec import Job
from launcher.store.checkpoints.reader import SAVED_BYTES_PER_PARAMETER
from launcher.units import GIB

_LARGEST_BUFFER = 16 * GIB


def buffer_bytes(job: Job, spare_on_node: float) -> int:
    """Return the most that a rank may buffer. It shrinks as needed, so that saving is never why a job does not fit."""
    return int(max(0, min(_LARGEST_BUFFER, spare_on_node / job.gpus / 2)))


def saving_bytes(job: Job, spare_on_node: float) -> float:
    if not job.saves_checkpoints:
        return 0
    share = SAVED_BYTES_PER_PARAMETER * job.model_spec.parameters / job.world_size
    return min(share, buffer_bytes(job, spare_on_node))
