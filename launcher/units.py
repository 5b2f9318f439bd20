"""Sizes in bytes."""

GIB = 2**30
# Of one value, by the name of its precision.
BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
