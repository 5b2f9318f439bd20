"""DeepSpeed's own verdict on a config."""

import json
import os
from unittest import mock


def config_with(keys):
    """From dotted paths."""
    config = {}
    for path, value in keys.items():
        *sections, key = path.split(".")
        section = config
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = value
    return config


def parse_with_deepspeed(dry_run_result, ranks=None):
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
        from deepspeed.runtime.config import DeepSpeedConfig

    # It takes the number of data-parallel ranks from a process group, which a dry run does not have.
    dp = ranks or dry_run_result["job"]["dp"]
    with (
        mock.patch("deepspeed.comm.get_world_size", return_value=dp),
        mock.patch("deepspeed.comm.get_rank", return_value=0),
    ):
        return DeepSpeedConfig(json.loads(dry_run_result["files"]["ds_config.json"]))
