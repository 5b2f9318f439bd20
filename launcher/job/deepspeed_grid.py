"""Reads the tensor and sequence parallelism that a DeepSpeed config sets up by itself."""

from collections.abc import Mapping
from typing import Any

from launcher.job.spec import Job


def stated_size(value: Any) -> int:
    return value if type(value) is int and value > 1 else 1


def autotp_size(keys: Mapping[str, Any]) -> int:
    return stated_size(keys.get("tensor_parallel", {}).get("autotp_size"))


def ranks_sharing_a_batch(keys: Mapping[str, Any]) -> int:
    """Return how many ranks make one data-parallel rank under DeepSpeed's own tensor and sequence parallelism."""
    return autotp_size(keys) * stated_size(keys.get("sequence_parallel_size"))


def leaves_groups_to_script(keys: Mapping[str, Any]) -> bool:
    """Return whether the script has to create the sequence-parallel groups.

    By itself, sequence_parallel_size enters DeepSpeed's batch arithmetic and creates no groups.
    """
    passes = keys.get("compile", {}).get("passes")
    makes_groups = "data_parallel_size" in keys or (isinstance(passes, list) and "autosp" in passes)
    return stated_size(keys.get("sequence_parallel_size")) > 1 and not makes_groups


def sets_tensor_size(job: Job) -> bool:
    """Return whether --mp reaches a script through the DeepSpeed config."""
    return job.backend == "deepspeed" and ranks_sharing_a_batch(job.deepspeed_keys) > 1
