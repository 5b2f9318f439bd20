"""Writes a checkpoint as a Hugging Face model folder, one tensor at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from launcher.data.tokenizer import Tokenizer, load_tokenizer
from launcher.models.base import ModelSpec
from launcher.models.tensors import TensorSpec
from launcher.problems import Failure
from launcher.results.export_files import describing_files
from launcher.store.checkpoints.reader import Checkpoint
from launcher.store.checkpoints.safetensors_layout import header
from launcher.store.files import write_json, write_whole
from launcher.store.huggingface import model_folder
from launcher.store.huggingface.drafts import drafting
from launcher.store.huggingface.hub import OFFLINE

SHARD_BYTES = 5 * 10**9
_DTYPES: dict[str, np.dtype[Any]] = {
    "fp32": np.dtype("<f4"),
    "fp16": np.dtype("<f2"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
# The tensors of each file.
_Shards = dict[str, list[TensorSpec]]


def export(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    out: Path,
    on_tensor: Callable[[], None],
    dtype_name: str = "fp32",
) -> None:
    """Write the model to `out`. It appears only once all of it has been read back and matches the checkpoint."""
    dtype = _DTYPES[dtype_name]
    texts = describing_files(checkpoint, tokenizer, dtype.name)
    with drafting(out) as draft:
        model = checkpoint.job.model_spec
        shards = _plan_shards(model, dtype)
        for file, specs in shards.items():
            _write_shard(draft / file, checkpoint, specs, dtype, on_tensor)
        if len(shards) > 1:
            places = {spec.huggingface_name: file for file, specs in shards.items() for spec in specs}
            index = {"metadata": {"total_size": dtype.itemsize * model.parameters}, "weight_map": places}
            write_json(draft / model_folder.WEIGHTS_INDEX, index)
        for name, text in texts.items():
            write_whole(draft / name, text)
        _check(draft, checkpoint, tokenizer, shards, dtype)


def _plan_shards(model: ModelSpec, dtype: np.dtype[Any]) -> _Shards:
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        model.huggingface_tensors,
        get_storage_size=lambda spec: dtype.itemsize * spec.size,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    specs = model.huggingface_tensors
    return {file: [specs[name] for name in names] for file, names in split.filename_to_tensors.items()}


def _read(checkpoint: Checkpoint, spec: TensorSpec, dtype: np.dtype[Any]) -> NDArray[Any]:
    # What is too large for the type becomes infinite, and is then reported.
    with np.errstate(over="ignore"):
        return checkpoint.read(spec.name, spec.offset, spec.size).reshape(spec.shape).astype(dtype, copy=False)


def _write_shard(
    path: Path, checkpoint: Checkpoint, specs: list[TensorSpec], dtype: np.dtype[Any], on_tensor: Callable[[], None]
) -> None:
    layout = {spec.huggingface_name: (dtype, spec.huggingface_shape) for spec in specs}
    with path.open("wb") as file:
        file.write(header(layout, {"format": "pt"}))
        for spec in specs:
            converted = model_folder.to_theirs(checkpoint.job.model_spec, spec, _read(checkpoint, spec, dtype))
            file.write(np.ascontiguousarray(converted).view(np.uint8).data)
            on_tensor()


def _check(
    folder: Path, checkpoint: Checkpoint, tokenizer: Tokenizer | None, shards: _Shards, dtype: np.dtype[Any]
) -> None:
    """Read the folder as `--init-from` would, and fail if it differs from the checkpoint or is not finite."""
    model = checkpoint.job.model_spec
    read_back = model_folder.read_model(str(folder), OFFLINE).model
    faults = [f"{name} in config.json" for name, value in model.shape.items() if read_back.shape[name] != value]
    for file, specs in shards.items():
        for spec in specs:
            # Reopen the file for each tensor, so that the pages already compared are released.
            with safe_open(folder / file, "numpy") as tensors:
                written = model_folder.from_theirs(model, spec, tensors.get_tensor(spec.huggingface_name))
            if not (np.isfinite(written).all() and np.array_equal(written, _read(checkpoint, spec, dtype))):
                faults.append(spec.name)
    if tokenizer and load_tokenizer(str(folder)).identity != tokenizer.identity:
        faults.append("the tokenizer")
    if faults:
        listed = ", ".join(faults[:5])
        raise Failure(f"The export did not read back equal to the checkpoint, or is not finite in {dtype}: {listed}.")
