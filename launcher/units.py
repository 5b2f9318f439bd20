"""Defines sizes in bytes, and puts counts into words."""

GIB = 2**30
# The size of one value in each precision.
BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
