"""Works out the CPUs and the memory that a job asks a scheduler for, on each node."""

import math
from typing import NamedTuple

from launcher.job.cluster_values import ALL_MEMORY, mebibytes
from launcher.job.spec import Job
from launcher.plan.estimate import Estimate

# A rank needs CPUs for its own thread, NCCL's, and those that read data. Offloading also runs Adam on the host.
_CPUS_PER_GPU = 4
_CPUS_PER_OFFLOADING_GPU = 8
# The plan does not count a script's data loaders, and going over the request is fatal.
_MEMORY_MARGIN = 1.25
_SPARE_MIB_PER_RANK = {"cuda": 12 * 2**10, "cpu": 2**9}
# A node keeps some of its CPUs and memory for its own services.
USABLE_SHARE = 0.9


class NodeRequest(NamedTuple):
    cpus: int
    # The memory that the plan says is needed, and the larger amount that is requested. Both are None without a plan.
    needed_mib: int | None
    memory_mib: int | None

    @classmethod
    def planned(cls, job: Job, estimate: Estimate | None) -> "NodeRequest":
        cpus = job.gpus
        if job.device == "cuda":
            cpus *= _CPUS_PER_GPU if job.offload == "none" else _CPUS_PER_OFFLOADING_GPU
        if estimate is None:
            return cls(cpus, None, None)
        needed = sum(estimate.memory.host_parts.values())
        if job.device == "cpu":
            needed += job.gpus * estimate.memory.needed
        needed_mib = math.ceil(needed / 2**20)
        with_margin = _MEMORY_MARGIN * needed_mib + _SPARE_MIB_PER_RANK[job.device] * job.gpus
        with_margin += estimate.memory.checkpoint_copy / 2**20
        return cls(cpus, needed_mib, 2**10 * math.ceil(with_margin / 2**10))

    def within(self, cpus: int, memory_mib: int) -> "NodeRequest":
        """Return the request without the margins that a node of this size cannot give."""
        smaller = self._replace(cpus=max(1, min(self.cpus, cpus)))
        if self.needed_mib is None or self.memory_mib is None:
            return smaller
        usable = max(int(USABLE_SHARE * memory_mib), min(self.needed_mib, memory_mib))
        return smaller._replace(memory_mib=min(self.memory_mib, usable))

    def advise_on(self, memory: str | None, origin: str = "--memory") -> list[str]:
        if not memory or memory == ALL_MEMORY or not self.needed_mib or mebibytes(memory) >= self.needed_mib:
            return []
        return [f"{self.describe_need()}, and {origin} is {memory}. The scheduler may end the job for using more."]

    def describe_need(self) -> str:
        return f"The job needs about {(self.needed_mib or 0) / 2**10:,.1f} GiB of memory on each node"
