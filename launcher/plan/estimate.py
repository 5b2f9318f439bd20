"""Holds a job's predicted memory and time on some hardware."""

from typing import Any, NamedTuple

from launcher.job.spec import Job
from launcher.plan.hardware import Hardware
from launcher.plan.memory import Memory, estimate_memory
from launcher.plan.timing import step_seconds
from launcher.units import GIB

# A job that needs no more than this share of the memory has room for the error of its estimate.
ROOMY = 0.9
# Trainers differ more than layouts do. These shares of the predicted time span most published runs.
_TIME_RANGE = (0.7, 1.3)


def fullness(job: Job, hardware: Hardware, memory: Memory) -> float:
    """Return what the job needs of the scarcer of GPU and host memory, as a share of what there is."""
    on_host = sum(memory.host_parts.values())
    if job.device == "cpu":
        return (job.gpus * memory.needed + on_host) / (hardware.host_memory_gib * GIB)
    return max(memory.needed / (hardware.memory_gib * GIB), on_host / (hardware.host_memory_gib * GIB))


class Estimate(NamedTuple):
    job: Job
    hardware: Hardware
    memory: Memory
    seconds: dict[str, float]

    @property
    def fullness(self) -> float:
        return fullness(self.job, self.hardware, self.memory)

    @property
    def fits(self) -> bool:
        return self.fullness <= 1

    @property
    def step_time_s(self) -> float:
        return sum(self.seconds.values())

    @property
    def step_time_range_s(self) -> tuple[float, float]:
        low, high = _TIME_RANGE
        return low * self.step_time_s, high * self.step_time_s

    def to_json(self) -> dict[str, Any]:
        job, step_s, peak = self.job, self.step_time_s, self.hardware.peak_flops(self.job)
        return {
            "hardware": self.hardware.name,
            "parameters": job.model_spec.parameters,
            "active_parameters": job.model_spec.active_parameters,
            "flops_per_step": job.flops_per_step,
            "step_time_s": step_s,
            "step_time_range_s": list(self.step_time_range_s),
            "tokens_per_s": job.global_batch * job.seq / step_s,
            "peak_tflops": peak / 1e12,
            "mfu": job.flops_per_step / (step_s * job.world_size * peak),
            "days": job.steps * step_s / 86400,
            "gpu_hours": job.steps * step_s * job.world_size / 3600,
            "fits": self.fits,
            "headroom": 1 - self.fullness,
            "memory_bytes": {"total": sum(self.memory.parts.values()), **self.memory.parts},
            "host_memory_bytes": {"total": sum(self.memory.host_parts.values()), **self.memory.host_parts},
            "checkpoint_copy_bytes": self.memory.checkpoint_copy,
            "time_s": self.seconds,
        }


def estimate(job: Job, hardware: Hardware) -> Estimate:
    return Estimate(job, hardware, estimate_memory(job, hardware), step_seconds(job, hardware))
