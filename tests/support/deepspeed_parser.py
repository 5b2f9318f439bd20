"""DeepSpeed's own verdict on a config."""

import json
import os
from unittest import mock


def parse_with_deepspeed(dry_run_result):
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
        from deepspeed.runtime.config import DeepSpeedConfig

    # It takes the number of data-parallel ranks from a process group, which a dry run does not have.
    dp = dry_run_result["job"]["dp"]
    with (
        mock.patch("deepspeed.comm.get_world_size", return_value=dp),
        mock.patch("deepspeed.comm.get_rank", return_value=0),
    ):
        return DeepSpeedConfig(json.loads(dry_run_result["files"]["ds_config.json"]))
