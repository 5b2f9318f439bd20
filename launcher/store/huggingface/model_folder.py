"""Reads the config, files and tensor layouts of a Hugging Face model folder. Each family names its own tensors."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from launcher.job.sources import parse_json
from launcher.job.textfile import read_small_file
from launcher.models import FAMILIES
from launcher.models.base import ModelSpec
from launcher.models.tensors import TensorSpec
from launcher.problems import Refusal, brief
from launcher.store.huggingface.hub import HubAccess, find_file, find_first_file

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
OUTPUT_LAYER = "lm_head.weight"
_INSTEAD = {
    "--init-from": "Name a model's folder, or a run that has saved a checkpoint.",
    "--model": "Name a model's folder. For a run's shape, use --job.",
}
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
# Older releases of transformers saved these constants among the weights.
_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")


def to_theirs(model: ModelSpec, spec: TensorSpec, tensor: Any) -> Any:
    """Convert a numpy array or a torch tensor from our layout to Hugging Face's."""
    if spec.fused_projections > 1:
        tensor = tensor.reshape(model.heads, spec.fused_projections, -1).swapaxes(0, 1).reshape(tensor.shape)
    if spec.is_transposed:
        tensor = tensor.T
    return tensor


def from_theirs(model: ModelSpec, spec: TensorSpec, tensor: Any) -> Any:
    if spec.is_transposed:
        tensor = tensor.T
    if spec.fused_projections > 1:
        tensor = tensor.reshape(spec.fused_projections, model.heads, -1).swapaxes(0, 1).reshape(tensor.shape)
    return tensor


class ModelDescription(NamedTuple):
    model: ModelSpec
    config: dict[str, Any]


def read_model(
    source: str, hub: HubAccess, option: str = "--init-from", *, is_for_script: bool = False
) -> ModelDescription:
    """Read the model that a hub name, a folder or a config's path describes. Refuse one that we cannot train."""
    is_file = source.startswith("/") and Path(source).is_file()
    path = Path(source) if is_file else find_file(source, CONFIG, hub)
    if path is None:
        raise Refusal(f"{option} {source} holds no Hugging Face {CONFIG}. {_INSTEAD[option]}")
    config = parse_json(read_small_file(path, "model's config"), path)
    families = {name: family for family in FAMILIES.values() for name in family.huggingface_types}
    model_type = config.get("model_type")
    way_out = f"Give another model, or train this one with your own --script and no {option}."
    if is_for_script:
        way_out = f"So its memory cannot be planned. Leave {option} out: the script runs without it."
    if not isinstance(model_type, str) or model_type not in families:
        known = ", ".join(families)
        raise Refusal(f"{option} {source} has the model_type {brief(model_type)}, and gptlaunch has {known}. {way_out}")
    try:
        return ModelDescription(families[model_type].from_huggingface_config(config), config)
    except ValueError as variation:
        raise Refusal(f"{option} {source} {variation}. {way_out}") from None


def fetch_weights(source: str, hub: HubAccess) -> list[Path]:
    first = find_first_file(source, (WEIGHTS, WEIGHTS_INDEX), hub)
    files = [first]
    if first and first.name == WEIGHTS_INDEX:
        files = [find_file(source, name, hub) for name in _shard_names(first)]
    if None in files:
        raise Refusal(
            f"--init-from {source} lacks {WEIGHTS} or one of its shards. Pickled weights are never loaded: "
            "save the model again with save_pretrained."
        )
    return [file for file in files if file]


class StoredTensor(NamedTuple):
    """Describes a tensor in a safetensors file."""

    file: str
    key: str
    shape: tuple[int, ...]
    dtype: str


def list_weights(files: Iterable[Path | str], model: ModelSpec) -> dict[str, StoredTensor]:
    """Return the files' tensors by their bare names, reading only the headers."""
    from safetensors import SafetensorError, safe_open

    found = {}
    for file in files:
        try:
            with safe_open(file, "numpy") as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    header = tensors.get_slice(key)
                    found[bare_name(model, key)] = StoredTensor(
                        str(file), key, tuple(header.get_shape()), header.get_dtype()
                    )
        except SafetensorError as error:
            raise Refusal(f"{file} is damaged ({error}). Download or copy it again.") from None
    # Of a tied pair, a file may hold either one.
    if model.tied_tensor and OUTPUT_LAYER in found:
        found.setdefault(bare_name(model, model.tensors[model.tied_tensor].huggingface_name), found[OUTPUT_LAYER])
    return found


def check_weights(files: list[Path], model: ModelSpec) -> list[str]:
    """Refuse weights that are missing, misshapen or quantized. Return the names of those that the model cannot use."""
    found = list_weights(files, model)
    for spec in model.huggingface_tensors.values():
        key = bare_name(model, spec.huggingface_name)
        stored = found.pop(key, None)
        if stored is None or stored.shape != spec.huggingface_shape:
            state = f"has the shape {list(stored.shape)}" if stored else "is missing"
            raise Refusal(
                f"{key} {state} in {files[0].parent}, and its {CONFIG} calls for {list(spec.huggingface_shape)}. "
                "Download or save the model again."
            )
        if stored.dtype not in _FLOAT_TYPES:
            raise Refusal(f"{key} in {stored.file} is quantized to {stored.dtype}. Give a model in 16 or 32 bits.")
    return [stored.key for name, stored in found.items() if name != OUTPUT_LAYER and not name.endswith(_BUFFERS)]


def bare_name(model: ModelSpec, key: str) -> str:
    """Return a tensor's name without the family's prefix, which some files have and others leave out."""
    return key.removeprefix(model.huggingface_prefix)


def _shard_names(index: Path) -> list[str]:
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        if names and all(Path(name).name == name for name in names):
            return sorted(names)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise Refusal(f"{index} does not list the files beside it in a weight_map. Download or copy it again.")
