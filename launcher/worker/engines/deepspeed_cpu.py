"""Lets DeepSpeed run on the CPU without compiling anything. It is never imported on a GPU.

It imports nothing of ours, because users' scripts get it too.
"""

import deepspeed


def adapt_to_cpu() -> None:
    # DeepSpeed's shared-memory all-reduce compiles C++ for minutes and leaves files in /dev/shm. Gloo needs neither.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed refuses fp16 on CPUs without native instructions, though torch computes it everywhere.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
