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
        "overlap": job.device == "cuda" and job.pp == 1,
    }


BACKEND = Backend("colossalai.json", _template_values, torchrun, escape=escape_for_torchrun)
