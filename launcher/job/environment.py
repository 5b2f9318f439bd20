"""Which environment variables reach the ranks, and which are too secret to be written down."""

import re
from collections.abc import Mapping
from typing import Any

from launcher.job.spec import Job

FORWARDED_NAMES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "CUDA_HOME", "CUDA_DEVICE_MAX_CONNECTIONS")
FORWARDED_PREFIXES = ("NCCL_", "GLOO_", "UCX_", "FI_", "TORCH_", "PYTORCH_", "TRITON_", "DS_", "OMP_", "HF_", "WANDB_")
_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|PRIVATE|KEY|WEBHOOK|(^|_)(PAT|PWD)$", re.I)
# A password inside a URL, or the prefix of a well-known kind of token.
_SECRET_VALUE = re.compile(r"://[^/\s]*@|^(hf_|ghp_|github_pat_|glpat-|sk-|xox.-|AKIA)")


def is_secret(name: str, value: str) -> bool:
    # MAX_TOKEN_LEN=512 and its like.
    is_plain_setting = re.fullmatch(r"\d{0,4}|true|false", value, re.I) and not re.search("PASS|PWD", name, re.I)
    return bool((_SECRET_NAME.search(name) and not is_plain_setting) or _SECRET_VALUE.search(value))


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
