"""Lets `from_pretrained` load a model of which there is only the config."""

import copy
import functools
import os
import re
import tempfile
from typing import Any

import torch

from ..pretend_gpu.errors import Unsupported
from ..pretend_gpu.values import note_made_up
from .weight_files import save_hollow

_NO_WEIGHTS = re.compile(r"model\.safetensors|pytorch_model.*\.bin")
_OF_THE_HUB = ("revision", "token", "cache_dir", "local_files_only", "subfolder")


def adapt(module: Any, rehearsal: Any) -> None:
    load = module.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(load)
    def load_hollow(kind: Any, pretrained_model_name_or_path: Any, *given: Any, **named: Any) -> Any:
        name = pretrained_model_name_or_path
        _ask_for_plain_flash_attention(named)
        try:
            return load(kind, name, *given, **named)
        except OSError as error:
            if not _NO_WEIGHTS.search(str(error)) or "cut short" in str(error):
                raise
        note_made_up(f"the weights of {name}, which were not read: their shapes come from its config", "")
        model = load(kind, *_stand_in(kind, name, given, named, rehearsal.brief["scratch"]), **named)
        loaded = model[0] if isinstance(model, tuple) else model
        loaded.name_or_path = loaded.config.name_or_path = str(name)
        return model

    module.PreTrainedModel.from_pretrained = classmethod(load_hollow)


def _ask_for_plain_flash_attention(named: dict[str, Any]) -> None:
    """Replace the other builds of flash-attn, which keep the same tensors, with the one that has a stand-in."""
    holders = [(named, "attn_implementation")]
    if hasattr(named.get("config"), "__dict__"):
        holders.append((vars(named["config"]), "_attn_implementation_internal"))
    for holder, key in holders:
        if re.search(r"flash_attention_[34]|/.*flash-attn", str(holder.get(key))):
            holder[key] = "flash_attention_2"


def _stand_in(kind: Any, name: Any, given: Any, named: dict[str, Any], scratch: str) -> tuple[Any, ...]:
    """Write the model's config and hollow weights to a folder. Return the arguments for it, and change `named`."""
    of_the_hub = {key: named.pop(key) for key in _OF_THE_HUB if key in named}
    config = named.get("config")
    if config is None or isinstance(config, str | os.PathLike):
        overrides = {key: value for key, value in named.items() if key not in ("config", "quantization_config")}
        config = kind.config_class.from_pretrained(config or name, **of_the_hub, **overrides)
    config = copy.deepcopy(config)
    if quantization := vars(config).pop("quantization_config", None):
        _quantize_while_loading(dict(quantization), name, named)
        if "config" in named:
            named["config"] = copy.deepcopy(config)
    folder = tempfile.mkdtemp(dir=scratch)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        model = kind(config, *given)
    dtype = getattr(config, "dtype", None) or getattr(config, "torch_dtype", None) or torch.float32
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    weights = {}
    seen = set()
    for key, weight in model.state_dict(keep_vars=True).items():
        if id(weight) not in seen and key not in (getattr(model, "all_tied_weights_keys", None) or ()):
            weights[key] = weight.detach().to(dtype) if weight.is_floating_point() else weight
            seen.add(id(weight))
    config.to_json_file(os.path.join(folder, "config.json"))
    save_hollow(weights, os.path.join(folder, "model.safetensors"), {"format": "pt"})
    for key in ("use_safetensors", "variant"):
        named.pop(key, None)
    return folder, *given


def _quantize_while_loading(quantization: dict[str, Any], name: Any, named: dict[str, Any]) -> None:
    method = quantization.get("quant_method", "bitsandbytes")
    if method != "bitsandbytes":
        raise Unsupported(f"{name} is quantized with {method}, and only its safetensors files have those shapes")
    from transformers import BitsAndBytesConfig

    named["quantization_config"] = BitsAndBytesConfig.from_dict(quantization)
