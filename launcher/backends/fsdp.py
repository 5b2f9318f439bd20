"""FSDP2: `fsdp.json` and torchrun."""

from typing import Any

from launcher.backends.base import Backend, escape_for_torchrun, torchrun
from launcher.job.spec import Job


def _template_values(job: Job) -> dict[str, Any]:
    shards = job.shard_size if job.zero else 1
    return {"shards": shards, "replicas": job.dp // shards}


BACKEND = Backend("fsdp.json", _template_values, torchrun, escape=escape_for_torchrun)
