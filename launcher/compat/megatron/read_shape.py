"""Reads the flags of `-o` that make a Llama of Megatron's GPT. Their meanings depend on one another."""

import re
from collections.abc import Mapping
from typing import Any

from launcher.job.options import OPTIONS
from launcher.problems import Refusal, brief

# This maps each flag to its number of values.
SHAPE_FLAGS = {
    "swiglu": 0,
    "normalization": 1,
    "position-embedding-type": 1,
    "use-rotary-position-embeddings": 0,
    "no-position-embedding": 0,
    "disable-bias-linear": 0,
    "group-query-attention": 0,
    "num-query-groups": 1,
    "use-rope-scaling": 0,
    "rope-scaling-factor": 1,
    "rotary-seq-len-interpolation-factor": 1,
    "rotary-percent": 1,
    "window-size": 1,
}
# These flags tell the two families apart. GPT-2's values are Megatron's defaults.
_GPT2 = {"swiglu": None, "normalization": "LayerNorm", "position-embedding-type": "learned_absolute"}
_LLAMA = {"swiglu": "", "normalization": "RMSNorm", "position-embedding-type": "rope", "disable-bias-linear": ""}
_WHOLE_LLAMA = " ".join(f"--{name} {value}".strip() for name, value in _LLAMA.items())
NEITHER_FAMILY = f"-o describes neither GPT-2 nor a Llama. A Llama has all of {_WHOLE_LLAMA}, and GPT-2 has none."
NEITHER_FAMILY += " Flags that are only for a --script go after --."
# This key among the settings says that the flags are right only if the model turns out to be a Llama.
PRESUMES_LLAMA = "presumes a Llama"


def read_shape_flags(given: Mapping[str, str], stated: Mapping[str, Any], *, has_model: bool) -> dict[str, Any]:
    """Return the settings that the shape flags in `given` stand for. A switch has the value "" there.

    `stated` holds what the job sets otherwise, and `has_model` says whether the job already names a shape.
    """
    flags = dict(given)
    if "use-rotary-position-embeddings" in flags:
        flags["position-embedding-type"] = "rope"
    settings = _grouped_heads(flags) | _rope_scaling(flags) | _window(flags)
    if not re.fullmatch(r"1(\.0*)?", flags.get("rotary-percent", "1")):
        raise Refusal("--rotary-percent in -o must be 1: rotary positions always turn the whole head.")
    traits = {name: flags[name] for name in _LLAMA if name in flags}
    if not traits and "no-position-embedding" not in flags:
        return settings
    if traits.items() <= _GPT2.items() and "no-position-embedding" not in flags:
        return settings | {"arch": "gpt2"}
    if not traits.items() <= _LLAMA.items():
        raise Refusal(NEITHER_FAMILY)
    if traits != _LLAMA:
        return settings | {PRESUMES_LLAMA: True}
    settings["arch"] = "llama"
    if has_model:
        return settings
    # Where Megatron's defaults differ from ours, Megatron's apply.
    if "tie_embeddings" not in stated:
        settings["tie_embeddings"] = True
    has_saved_shape = "load" in stated or stated.get("resume", "auto") != "auto"
    default_hidden = None if has_saved_shape else OPTIONS["hidden"].default
    hidden = stated.get("hidden", default_hidden)
    if not stated.keys() & {"ffn", "expert_ffn"} and str(hidden).isdecimal():
        settings["ffn"] = 8 * int(hidden) // 3 // 64 * 64
    return settings


def _grouped_heads(flags: Mapping[str, str]) -> dict[str, Any]:
    if "group-query-attention" in flags:
        return {"kv_heads": flags.get("num-query-groups", 1)}
    if "num-query-groups" in flags:
        raise Refusal("--num-query-groups in -o means nothing without --group-query-attention. Add that.")
    return {}


def _rope_scaling(flags: Mapping[str, str]) -> dict[str, Any]:
    linear = flags.get("rotary-seq-len-interpolation-factor")
    if "use-rope-scaling" in flags:
        if linear:
            raise Refusal("-o has both --use-rope-scaling and --rotary-seq-len-interpolation-factor. Give only one.")
        return {"rope_scaling": f"llama3:{flags.get('rope-scaling-factor', 8)}"}
    if "rope-scaling-factor" in flags:
        raise Refusal("--rope-scaling-factor in -o means nothing without --use-rope-scaling. Add that.")
    return {"rope_scaling": f"linear:{linear}"} if linear else {}


def _window(flags: Mapping[str, str]) -> dict[str, Any]:
    if "window-size" not in flags:
        return {}
    before, _, after = flags["window-size"].strip("()").replace(" ", "").partition(",")
    if not before.isdecimal() or after != "0":
        raise Refusal(
            f"--window-size in -o must be the earlier tokens and 0, such as 4095,0, not {brief(flags['window-size'])}."
        )
    return {"window": int(before) + 1}
