"""Hugging Face's model folders: their config, their files and their tensor layouts. The names are each family's."""

import json
from pathlib import Path
from typing import Any

from launcher.models import FAMILIES
from launcher.models.base import ModelSpec
from launcher.models.tensors import TensorSpec
from launcher.problems import Refusal
from launcher.store.hub import HubAccess, find_file

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


def to_theirs(model: ModelSpec, spec: TensorSpec, tensor: Any) -> Any:
    """For numpy's arrays and torch's tensors alike."""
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


def read_model(source: str, hub: HubAccess) -> ModelSpec:
    """Refuses what is not an architecture that we train."""
    path = find_file(source, "config.json", hub)
    if path is None:
        raise Refusal(f"--init-from {source} holds neither a checkpoint nor a Hugging Face config.json.")
    config = _read_object(path)
    for family in FAMILIES.values():
        if config.get("model_type") == family.huggingface_type:
            try:
                return family.from_huggingface_config(config)
            except ValueError as variation:
                raise Refusal(f"--init-from {source} {variation}.") from None
    titles = " or ".join(family.title for family in FAMILIES.values())
    raise Refusal(f"--init-from {source} is a {config.get('model_type')} model. Give a {titles}, such as gpt2.")


def fetch_weights(source: str, hub: HubAccess) -> list[Path]:
    single = find_file(source, WEIGHTS, hub)
    index = None if single else find_file(source, WEIGHTS_INDEX, hub)
    names = sorted(set(_read_object(index).get("weight_map", {}).values())) if index else []
    files = [find_file(source, name, hub) for name in names] or [single]
    if None in files:
        raise Refusal(
            f"--init-from {source} lacks {WEIGHTS} or one of its shards. Pickled weights are never loaded: "
            "save the model again with save_pretrained."
        )
    return [file for file in files if file]


def check_weights(files: list[Path], model: ModelSpec) -> None:
    from safetensors import SafetensorError, safe_open

    found: dict[str, list[int]] = {}
    for file in files:
        try:
            with safe_open(file, "numpy") as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    found[bare_name(model, key)] = tensors.get_slice(key).get_shape()
        except SafetensorError as error:
            raise Refusal(f"{file} is damaged ({error}). Download or copy it again.") from None
    for spec in model.tensors.values():
        key = bare_name(model, spec.huggingface_name)
        if sorted(found.get(key, ())) != sorted(spec.shape):
            state = f"has the shape {found[key]}" if key in found else "is missing"
            raise Refusal(f"{key} {state} in {files[0].parent}, which does not fit its config.json.")


def bare_name(model: ModelSpec, key: str) -> str:
    """The same for a file that has the family's prefix and for one that leaves it out."""
    return key.removeprefix(model.huggingface_prefix)


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise Refusal(f"{path} is not a JSON object. Download or copy it again.") from None
