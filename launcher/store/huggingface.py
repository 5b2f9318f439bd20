"""Hugging Face's GPT-2 format: its config, its tensor names and its tensor layouts."""

import json
from pathlib import Path
from typing import Any

from launcher.job.problems import Refusal
from launcher.job.spec import Job
from launcher.store.hub import find_file

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_SHAPE_KEYS = {
    "layers": ("n_layer", 12),
    "hidden": ("n_embd", 768),
    "heads": ("n_head", 12),
    "vocab": ("vocab_size", 50257),
    "max_positions": ("n_positions", 1024),
}
# Variations that the config allows, with the values at which it is our architecture.
_ARCHITECTURE: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}
_MODULES = {
    "embedding": "wte",
    "positions": "wpe",
    "norm": "ln_f",
    "blocks": "h",
    "norm1": "ln_1",
    "norm2": "ln_2",
    "attention": "attn",
    "qkv": "c_attn",
    "out": "c_proj",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


def their_name(name: str) -> str:
    return "transformer." + ".".join(_MODULES.get(part, part) for part in name.split("."))


def is_transposed(name: str) -> bool:
    return name.endswith(("qkv.weight", "up.weight"))


def to_theirs(name: str, tensor: Any, heads: int) -> Any:
    """Their matrices are [in, out], and their QKV is all queries, then keys, then values. Ours is head by head."""
    if ".qkv." in name:
        tensor = tensor.reshape(heads, 3, -1).swapaxes(0, 1).reshape(tensor.shape)
    return tensor.T if is_transposed(name) else tensor


def from_theirs(name: str, tensor: Any, heads: int) -> Any:
    tensor = tensor.T if is_transposed(name) else tensor
    return tensor.reshape(3, heads, -1).swapaxes(0, 1).reshape(tensor.shape) if ".qkv." in name else tensor


def their_config(job: Job, end_of_text: int | None) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{key: getattr(job, name) for name, (key, _) in _SHAPE_KEYS.items()},
        **{key: allowed[0] for key, allowed in _ARCHITECTURE.items()},
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), job.dropout),
        "bos_token_id": end_of_text,
        "eos_token_id": end_of_text,
    }


def read_shape(source: str, *, offline: bool) -> dict[str, int]:
    """The model's shape under our option names. Refuses what is not the architecture that we train."""
    path = find_file(source, "config.json", offline=offline)
    if path is None:
        raise Refusal(f"--init-from {source} holds neither a checkpoint nor a Hugging Face config.json.")
    config = _read_object(path)
    if config.get("model_type") != "gpt2":
        raise Refusal(f"--init-from {source} is a {config.get('model_type')} model. Give a GPT-2, such as gpt2.")
    shape = {name: config.get(key, default) for name, (key, default) in _SHAPE_KEYS.items()}
    for key, allowed in {**_ARCHITECTURE, "n_inner": (None, 4 * shape["hidden"])}.items():
        if config.get(key, allowed[0]) not in allowed:
            raise Refusal(f"--init-from {source} has {key} = {config[key]}, and our GPT-2 has {allowed[0]}.")
    return shape


def fetch_weights(source: str, *, offline: bool) -> list[Path]:
    single = find_file(source, WEIGHTS, offline=offline)
    index = None if single else find_file(source, WEIGHTS_INDEX, offline=offline)
    names = sorted(set(_read_object(index).get("weight_map", {}).values())) if index else []
    files = [find_file(source, name, offline=offline) for name in names] or [single]
    if None in files:
        raise Refusal(
            f"--init-from {source} lacks {WEIGHTS} or one of its shards. Pickled weights are never loaded: "
            "save the model again with save_pretrained."
        )
    return [file for file in files if file]


def check_weights(files: list[Path], shapes: dict[str, tuple[int, ...]]) -> None:
    from safetensors import SafetensorError, safe_open

    found: dict[str, list[int]] = {}
    for file in files:
        try:
            with safe_open(file, "numpy") as tensors:
                found |= {bare_name(key): tensors.get_slice(key).get_shape() for key in tensors.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise Refusal(f"{file} is damaged ({error}). Download or copy it again.") from None
    for name, shape in shapes.items():
        key = bare_name(their_name(name))
        if sorted(found.get(key, ())) != sorted(shape):
            state = f"has the shape {found[key]}" if key in found else "is missing"
            raise Refusal(f"{key} {state} in {files[0].parent}, which does not fit its config.json.")


def bare_name(key: str) -> str:
    """Older files leave this prefix out."""
    return key.removeprefix("transformer.")


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise Refusal(f"{path} is not a JSON object. Download or copy it again.") from None
