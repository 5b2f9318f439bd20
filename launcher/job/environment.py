"""Which environment variables reach the ranks, and which are too secret to be written down."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.job.secrets import is_secret
from launcher.job.spec import Job

FORWARDED_NAMES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "CUDA_HOME", "CUDA_DEVICE_MAX_CONNECTIONS")
FORWARDED_PREFIXES = ("NCCL_", "GLOO_", "UCX_", "FI_", "TORCH_", "PYTORCH_", "TRITON_", "DS_", "OMP_", "HF_", "WANDB_")


def withhold_secrets(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """A source's settings with `NAME=SECRET` cut down to `NAME`, and the secrets that were taken out."""
    secrets: dict[str, str] = {}

    def public(entry: Any) -> Any:
        name, has_value, value = str(entry).partition("=")
        if has_value and is_secret(name, value):
            secrets[name] = value
            return name
        return entry

    entries = values.get("env")
    entries = [f"{name}={value}" for name, value in entries.items()] if isinstance(entries, dict) else entries
    if entries is None:
        return dict(values), {}
    return {**values, "env": [*map(public, entries if isinstance(entries, list | tuple) else [entries])]}, secrets


@contextlib.contextmanager
def exported(secrets: Mapping[str, str]) -> Iterator[None]:
    """In our own environment, which the ranks inherit or are sent, and only for as long as their job is in hand."""
    before = {name: os.environ.get(name) for name in secrets}
    os.environ.update(secrets)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def stated(job: Job) -> dict[str, str]:
    """What `--env NAME=VALUE` sets."""
    return {name: value for name, has_value, value in (entry.partition("=") for entry in job.env) if has_value}


def forwarded(job: Job, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables of the launching shell that other hosts get."""
    return {
        name: value
        for name, value in sorted(environment.items())
        if (name in FORWARDED_NAMES or name in job.env or name.startswith(FORWARDED_PREFIXES)) and name.isidentifier()
    }
