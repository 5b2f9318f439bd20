"""Reads and writes Hugging Face's configs of the model types that `llama` covers, for transformers 4 and 5."""

from collections.abc import Mapping
from typing import Any

from launcher.models.base import whole_number_in
from launcher.models.rope import RopeScaling

CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_SIZES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "vocab": "vocab_size",
    "max_positions": "max_position_embeddings",
    "ffn": "intermediate_size",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
}
# transformers assumes these values for keys that a config leaves out.
_COMMON_DEFAULTS = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MISTRAL_DEFAULTS = {"intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8}
_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "llama": {"intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": _MISTRAL_DEFAULTS | {"sliding_window": 4096},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
    "mixtral": {
        **_MISTRAL_DEFAULTS,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3_moe": {
        **_QWEN_DEFAULTS,
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    },
}
# These keys change what the model computes. With the listed values, it is our architecture.
_VARIATIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "per_layer_config": (),
    "auto_map": (),
    "router_jitter_noise": (0,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
}


def read_config(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Return the job's options for a config. A ValueError's text is written to follow the model's name."""
    model_type = stated["model_type"]
    config: dict[str, Any] = {**_COMMON_DEFAULTS, **_DEFAULTS[model_type], **stated}
    rope = _rope_parameters(config)
    config["rope_theta"] = rope.pop("rope_theta", config["rope_theta"])
    config["partial_rotary_factor"] = rope.pop("partial_rotary_factor", config.get("partial_rotary_factor"))
    _refuse_variations(config)
    options: dict[str, Any] = {}
    for option, key in _SIZES.items():
        is_derived = option in ("kv_heads", "head_dim") and config.get(key) is None
        options[option] = None if is_derived else whole_number_in(config, key)
    if model_type in ("mixtral", "qwen3_moe"):
        options |= _mixture(config, stated)
    return options | {
        "rope_theta": _number_above(1, config, "rope_theta"),
        "rope_scaling": str(_scaling(rope, config)),
        "norm_eps": _number_above(0, config, "rms_norm_eps"),
        "window": _window(config),
        "tie_embeddings": _switch(config, "tie_word_embeddings"),
        "qkv_bias": model_type == "qwen2",
        "qk_norm": model_type in ("qwen3", "qwen3_moe"),
    }


def _mixture(config: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    is_mixtral = config["model_type"] == "mixtral"
    # transformers 5 takes either name for both types.
    names = ("num_local_experts", "num_experts")
    usual_name = names[0] if is_mixtral else names[1]
    count_key = next((name for name in names if name in stated), usual_name)
    return {
        "experts": whole_number_in(config, count_key),
        "top_k": whole_number_in(config, "num_experts_per_tok"),
        "expert_ffn": whole_number_in(config, "intermediate_size" if is_mixtral else "moe_intermediate_size"),
        "norm_top_k": is_mixtral or _switch(config, "norm_topk_prob"),
    }


def _switch(config: Mapping[str, Any], key: str) -> bool:
    value = config[key]
    if type(value) is not bool:
        raise ValueError(f"has {key} = {value!r}, which is not true or false")
    return value


def _refuse_variations(config: Mapping[str, Any]) -> None:
    for key, allowed in _VARIATIONS.items():
        value = config.get(key)
        # Qwen2 has its biases whatever this key says.
        if key == "attention_bias" and config["model_type"] == "qwen2":
            continue
        if value not in (None, {}, *allowed):
            found = f"a {key}" if len(str(value)) > 60 else f"{key} = {value}"
            raise ValueError(f"has {found}, which gptlaunch's own models lack")


def _number_above(least: int, config: Mapping[str, Any], key: str) -> float:
    value = config[key]
    if type(value) not in (int, float) or not least < value < 1e30:
        raise ValueError(f"has {key} = {value!r}, which is not a number above {least}")
    return float(value)


def _rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rotary parameters. transformers 4 writes them as rope_scaling, and 5 as rope_parameters."""
    for key in ("rope_scaling", "rope_parameters"):
        if not config.get(key):
            continue
        if not isinstance(config[key], dict):
            raise ValueError(f"has {key} = {config[key]!r}, which is not an object")
        return dict(config[key])
    return {}


def _scaling(rope: Mapping[str, Any], config: Mapping[str, Any]) -> RopeScaling:
    original = "original_max_position_embeddings"
    if rope.get("rope_type", rope.get("type")) in ("llama3", "yarn"):
        rope = {**rope, original: config.get(original) or rope.get(original) or config["max_position_embeddings"]}
    try:
        return RopeScaling.from_config(rope)
    except ValueError as fault:
        raise ValueError(f"has {fault}") from None


def _window(config: Mapping[str, Any]) -> int:
    model_type, layers = config["model_type"], config["num_hidden_layers"]
    is_enabled = model_type in ("mistral", "mixtral") or (model_type != "llama" and config.get("use_sliding_window"))
    if not is_enabled or config["sliding_window"] is None:
        return 0
    if isinstance(config.get("layer_types"), list):
        key, full_layers = "layer_types", config["layer_types"].count("full_attention")
    elif model_type not in ("qwen2", "qwen3") or config["max_window_layers"] == 0:
        key, full_layers = "", 0
    else:
        key, full_layers = "max_window_layers", whole_number_in(config, "max_window_layers")
    if full_layers >= layers:
        return 0
    if full_layers:
        raise ValueError(f"has a sliding window in only some layers ({key}), which gptlaunch's own models lack")
    return whole_number_in(config, "sliding_window")


def types_that_hold(shape: Mapping[str, Any]) -> list[str]:
    """Return the model types that can hold this shape, plainest first, or raise ValueError with the reason."""
    if shape["qk_norm"] and shape["qkv_bias"]:
        raise ValueError("no Hugging Face model has both --qkv-bias and --qk-norm")
    if shape["experts"] and shape["qkv_bias"]:
        raise ValueError("neither Mixtral nor Qwen3-MoE has --qkv-bias")
    if shape["experts"] and not (shape["qk_norm"] or shape["norm_top_k"]):
        raise ValueError("only Qwen3-MoE, which needs --qk-norm, has --no-norm-top-k")
    if shape["experts"]:
        return ["qwen3_moe" if shape["qk_norm"] else "mixtral"]
    if shape["qk_norm"]:
        return ["qwen3"]
    if shape["qkv_bias"]:
        return ["qwen2"]
    # transformers refuses a Llama whose heads do not divide its hidden size, whatever their width.
    if shape["window"] or shape["hidden"] % shape["heads"]:
        return ["mistral"]
    return ["llama", "mistral"]


def mixture_names(shape: Mapping[str, Any]) -> tuple[str, tuple[str, str, str]]:
    """Return Hugging Face's names for the mixture's module, and for an expert's gate, up and down matrices."""
    if shape["qk_norm"]:
        return "mlp", ("gate_proj", "up_proj", "down_proj")
    return "block_sparse_moe", ("w1", "w3", "w2")


def write_config(shape: Mapping[str, Any], model_type: str, dropout: float) -> dict[str, Any]:
    """Return the config with the keys of transformers 4, which 5 reads too."""
    config: dict[str, Any] = {"model_type": model_type, "architectures": [CLASSES[model_type]]}
    config |= {key: shape[option] for option, key in _SIZES.items()}
    config |= {
        "hidden_act": "silu",
        "rms_norm_eps": shape["norm_eps"],
        "rope_theta": shape["rope_theta"],
        "rope_scaling": RopeScaling.parse(shape["rope_scaling"]).to_config(),
        "tie_word_embeddings": shape["tie_embeddings"],
        "attention_dropout": dropout,
    }
    if model_type != "llama":
        config["sliding_window"] = shape["window"] or None
    if model_type in ("qwen2", "qwen3", "qwen3_moe"):
        config["use_sliding_window"] = bool(shape["window"])
        config["max_window_layers"] = 0 if shape["window"] else shape["layers"]
    if model_type == "mixtral":
        config |= {"num_local_experts": shape["experts"], "num_experts_per_tok": shape["top_k"]}
    if model_type == "qwen3_moe":
        config |= {"num_experts": shape["experts"], "num_experts_per_tok": shape["top_k"]}
        config |= {"moe_intermediate_size": shape["expert_ffn"], "norm_topk_prob": shape["norm_top_k"]}
    return config
