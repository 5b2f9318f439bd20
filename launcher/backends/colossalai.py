"""ColossalAI: `colossalai.json`, a file of plugin arguments, and torchrun.

Its own `colossalai run` splits quoted arguments and exits 0 on some errors.
"""

from typing import Any

from launcher.backends.base import Backend, escape_for_torchrun, torchrun
from launcher.job.spec import Job


def _template_values(job: Job) -> dict[str, Any]:
    is_plain_zero = job.zero > 0 and job.mp == job.pp == 1
    return {
        "plugin": "gemini" if job.zero == 3 else "low_level_zero" if is_plain_zero else "hybrid",
        # Gemini's usual 32M values would put the whole of a small model into one chunk.
        "chunk_size_m": min(32.0, 12 * job.hidden**2 / 2**20),
        # At exactly 0, Gemini would build all the fp32 master weights on the GPU before offloading them.
        "offloaded_parameters": {"none": 0.0, "optimizer": 1e-9, "all": 1.0}[job.offload],
        # Pinning, which reducing in the background implies, keeps a host copy of every shard.
        "uses_host": job.device == "cuda" and (job.offload != "none" or job.placement == "auto"),
        "overlap": job.device == "cuda" and job.pp == 1,
    }


BACKEND = Backend("colossalai.json", _template_values, torchrun, escape=escape_for_torchrun)
