"""Writes a checkpoint as a Hugging Face model folder, one tensor at a time."""

import json
import math
import os
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from launcher.data.tokenizer import Tokenizer, load_tokenizer
from launcher.job.problems import Failure
from launcher.store import huggingface
from launcher.store.checkpoint import Checkpoint
from launcher.store.files import write_json, write_whole
from launcher.store.weights import weight_shapes

SHARD_BYTES = 5 * 10**9
_DRAFT = ".gptlaunch-export-"
_Shapes = dict[str, tuple[int, ...]]


def is_free(out: Path) -> bool:
    """A mount point holds lost+found, and an export that was killed leaves its draft."""
    if not out.is_dir():
        return not out.exists()
    return all(name == "lost+found" or name.startswith(_DRAFT) for name in os.listdir(out))


def export(checkpoint: Checkpoint, tokenizer: Tokenizer | None, out: Path, on_tensor: Callable[[], None]) -> None:
    """The model appears only once all of it has been read back and found equal to the checkpoint."""
    # A folder that is there already may be a mount point or someone's working folder, and so cannot be replaced.
    is_there = out.is_dir()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=out if is_there else out.parent) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        shards = _plan_shards(weight_shapes(checkpoint.job))
        for file, shapes in shards.items():
            _write_shard(draft / file, checkpoint, shapes, on_tensor)
        if len(shards) > 1:
            places = {huggingface.their_name(name): file for file, shapes in shards.items() for name in shapes}
            index = {"metadata": {"total_size": 4 * checkpoint.job.parameters}, "weight_map": places}
            write_json(draft / huggingface.WEIGHTS_INDEX, index)
        write_json(
            draft / "config.json", huggingface.their_config(checkpoint.job, tokenizer.end_id if tokenizer else None)
        )
        if tokenizer:
            _write_tokenizer(draft, tokenizer, checkpoint.job.max_positions)
        _check(draft, checkpoint, tokenizer, shards)
        if not is_there:
            draft.replace(out)
            return
        # Without its config, nothing takes the folder for a model.
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(out / path.name)


def _plan_shards(shapes: _Shapes) -> dict[str, _Shapes]:
    shards: list[_Shapes] = []
    room = 0
    for name, shape in shapes.items():
        if 4 * math.prod(shape) > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = shape
        room -= 4 * math.prod(shape)
    if len(shards) == 1:
        return {huggingface.WEIGHTS: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _read(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
    return checkpoint.read(name, 0, math.prod(shape)).reshape(shape)


def _write_shard(path: Path, checkpoint: Checkpoint, shapes: _Shapes, on_tensor: Callable[[], None]) -> None:
    """The safetensors library wants a whole file's tensors at once, so this writes its simple layout directly."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape in shapes.items():
        end = offset + 4 * math.prod(shape)
        theirs = shape[::-1] if huggingface.is_transposed(name) else shape
        header[huggingface.their_name(name)] = {"dtype": "F32", "shape": theirs, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            converted = huggingface.to_theirs(name, _read(checkpoint, name, shape), checkpoint.job.heads)
            file.write(np.ascontiguousarray(converted, "<f4").data)
            on_tensor()


def _write_tokenizer(folder: Path, tokenizer: Tokenizer, positions: int) -> None:
    write_whole(folder / "tokenizer.json", tokenizer.to_bytes())
    config = {
        # GPT-2's own class would rebuild the tokenizer in its image, whatever tokenizer.json says.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": positions,
        "model_input_names": ["input_ids", "attention_mask"],
        "bos_token": tokenizer.end_token,
        "eos_token": tokenizer.end_token,
    }
    write_json(folder / "tokenizer_config.json", config)


def _check(folder: Path, checkpoint: Checkpoint, tokenizer: Tokenizer | None, shards: dict[str, _Shapes]) -> None:
    """Reads the folder as `--init-from` would."""
    job = checkpoint.job
    shape = huggingface.read_shape(str(folder), offline=True)
    faults = [f"{name} in config.json" for name, value in shape.items() if value != getattr(job, name)]
    for file, shapes in shards.items():
        for name, dimensions in shapes.items():
            # Opened anew each time, so that the pages already compared are let go.
            with safe_open(folder / file, "numpy") as tensors:
                written = huggingface.from_theirs(name, tensors.get_tensor(huggingface.their_name(name)), job.heads)
            if not (np.isfinite(written).all() and np.array_equal(written, _read(checkpoint, name, dimensions))):
                faults.append(name)
    if tokenizer and load_tokenizer(str(folder)).identity != tokenizer.identity:
        faults.append("the tokenizer")
    if faults:
        raise Failure(
            f"The export did not read back equal to the checkpoint, or is not finite: {', '.join(faults[:5])}."
        )
