"""Small runs, and what they leave on the disk."""

import json
import math
from pathlib import Path

import numpy as np

from launcher.store.checkpoints.reader import KINDS, Checkpoint, list_checkpoints, step_of
from tests.support.commands import TINY

QUICK = f"{TINY} --backend fsdp --precision fp32"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def steps_in(folder):
    return sorted(map(step_of, list_checkpoints(Path(folder))))


def recorded(run):
    """Read strictly, as a user's own program would, and leave the times out."""
    path = Path(run, "metrics.jsonl")
    records = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    return [{key: value for key, value in record.items() if key != "timestamp"} for record in records]


def curve(run):
    return [(record["step"], record["loss"], record.get("val_loss")) for record in recorded(run)]


def is_finite(path):
    checkpoint = Checkpoint(path)
    sizes = {name: math.prod(shape) for name, shape in checkpoint.manifest["tensors"].items()}
    return all(
        np.isfinite(checkpoint.read(name, 0, size, kind)).all() for name, size in sizes.items() for kind in KINDS
    )
