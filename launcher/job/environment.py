"""Decides which environment variables reach the ranks, and which are too secret to be written down."""

from collections.abc import Mapping
from typing import Any

from launcher.job.secrets import is_secret
from launcher.job.spec import Job

# With these, a comparison gives one of its variants a share of the hosts, and of one host's GPUs.
HOSTS_VARIABLE, GPUS_VARIABLE = "GPTLAUNCH_HOSTS", "GPTLAUNCH_GPUS"
# These are not forwarded into an image, which has its own.
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "CUDA_HOME")
FORWARDED_NAMES = (*_SEARCH_PATHS, "CUDA_DEVICE_MAX_CONNECTIONS")
FORWARDED_PREFIXES = ("NCCL_", "GLOO_", "UCX_", "FI_", "TORCH_", "PYTORCH_", "TRITON_", "DS_", "OMP_", "HF_", "WANDB_")
# The store's library finds its credentials and its endpoint in these.
_STORE_PREFIXES = ("AWS_", "GOOGLE_", "AZURE_")


def withhold_secrets(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a source's settings with `NAME=SECRET` cut down to `NAME`, and the secrets that were taken out."""
    if values.get("env") is None:
        return dict(values), {}
    public, secrets = [], {}
    for entry in _as_entries(values["env"]):
        name, has_value, value = str(entry).partition("=")
        if has_value and is_secret(name, value):
            secrets[name] = value
            public.append(name)
        else:
            public.append(entry)
    return {**values, "env": public}, secrets


def _as_entries(env: Any) -> list[Any]:
    """Return `env` as a list. A job file may give a table, a list or one entry."""
    if isinstance(env, dict):
        return [f"{name}={value}" for name, value in env.items()]
    if isinstance(env, list | tuple):
        return list(env)
    return [env]


def stated(job: Job) -> dict[str, str]:
    """Return the variables that `--env NAME=VALUE` sets."""
    return dict(entry.split("=", 1) for entry in job.env if "=" in entry)


def forwarded(job: Job, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of the launching shell that other hosts and containers get."""
    names = {name for name in FORWARDED_NAMES if not (job.image and name in _SEARCH_PATHS)}
    return {
        name: value
        for name, value in sorted(environment.items())
        if (name in names or name in job.env or name.startswith(FORWARDED_PREFIXES)) and name.isidentifier()
    }


def store_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.startswith(_STORE_PREFIXES)}


def sent_to_hosts(job: Job, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that travel to another host's agent. Those of the store are never written down."""
    return forwarded(job, environment) | (store_variables(environment) if job.urls else {})
