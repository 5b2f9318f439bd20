"""Writes a checkpoint as a Hugging Face model folder, one tensor at a time."""

import json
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
from launcher.models.base import ModelSpec
from launcher.models.tensors import TensorSpec
from launcher.problems import Failure
from launcher.store import huggingface
from launcher.store.checkpoint import Checkpoint
from launcher.store.files import write_json, write_whole
from launcher.store.hub import OFFLINE

SHARD_BYTES = 5 * 10**9
_DRAFT = ".gptlaunch-export-"
_FP32_BYTES = 4
# The tensors of each file.
_Shards = dict[str, list[TensorSpec]]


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
        model = checkpoint.job.model
        shards = _plan_shards(model)
        for file, specs in shards.items():
            _write_shard(draft / file, checkpoint, specs, on_tensor)
        if len(shards) > 1:
            places = {spec.huggingface_name: file for file, specs in shards.items() for spec in specs}
            index = {"metadata": {"total_size": _FP32_BYTES * model.parameters}, "weight_map": places}
            write_json(draft / huggingface.WEIGHTS_INDEX, index)
        end_of_text = tokenizer.end_id if tokenizer else None
        config = model.huggingface_config(checkpoint.job.dropout)
        write_json(draft / "config.json", config | {"bos_token_id": end_of_text, "eos_token_id": end_of_text})
        if tokenizer:
            _write_tokenizer(draft, tokenizer, model.max_positions)
        _check(draft, checkpoint, tokenizer, shards)
        if not is_there:
            draft.replace(out)
            return
        # Without its config, nothing takes the folder for a model.
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(out / path.name)


def _plan_shards(model: ModelSpec) -> _Shards:
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        model.tensors,
        get_storage_size=lambda spec: _FP32_BYTES * spec.size,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    return {file: [model.tensors[name] for name in names] for file, names in split.filename_to_tensors.items()}


def _read(checkpoint: Checkpoint, spec: TensorSpec) -> NDArray[Any]:
    return checkpoint.read(spec.name, 0, spec.size).reshape(spec.shape)


def _write_shard(path: Path, checkpoint: Checkpoint, specs: list[TensorSpec], on_tensor: Callable[[], None]) -> None:
    """The safetensors library wants a whole file's tensors at once, so this writes its simple layout directly."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for spec in specs:
        end = offset + _FP32_BYTES * spec.size
        shape = spec.shape[::-1] if spec.is_transposed else spec.shape
        header[spec.huggingface_name] = {"dtype": "F32", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for spec in specs:
            converted = huggingface.to_theirs(checkpoint.job.model, spec, _read(checkpoint, spec))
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


def _check(folder: Path, checkpoint: Checkpoint, tokenizer: Tokenizer | None, shards: _Shards) -> None:
    """Reads the folder as `--init-from` would."""
    model = checkpoint.job.model
    read_back = huggingface.read_model(str(folder), OFFLINE)
    faults = [f"{name} in config.json" for name, value in model.shape.items() if read_back.shape[name] != value]
    for file, specs in shards.items():
        for spec in specs:
            # Opened anew each time, so that the pages already compared are let go.
            with safe_open(folder / file, "numpy") as tensors:
                written = huggingface.from_theirs(model, spec, tensors.get_tensor(spec.huggingface_name))
            if not (np.isfinite(written).all() and np.array_equal(written, _read(checkpoint, spec))):
                faults.append(spec.name)
    if tokenizer and load_tokenizer(str(folder)).identity != tokenizer.identity:
        faults.append("the tokenizer")
    if faults:
        raise Failure(
            f"The export did not read back equal to the checkpoint, or is not finite: {', '.join(faults[:5])}."
        )
