"""Reads a user's DeepSpeed config.

What it says about the job becomes ordinary settings, which flags can override and any backend can run. The rest is
kept in `deepspeed_keys`, where "auto" stands for whatever the finished job says.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

from launcher.compat.deepspeed import schema
from launcher.compat.deepspeed.optimizer import ADAM_SETTINGS
from launcher.job.other_names import renamed_by
from launcher.job.settings import Source
from launcher.job.sources import without_duplicates
from launcher.job.textfile import read_small_file
from launcher.problems import Refusal, brief, nearest

SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


class UserConfig(NamedTuple):
    stated: Source
    # DeepSpeed would assume these values where the file says nothing. Any other source overrides them.
    implied: Source
    warnings: list[str]


def read_deepspeed_config(path: Path) -> UserConfig:
    reader = _Reader(parse_config(path))
    if reader.faults:
        raise Refusal(*(f"In {path}, {fault}." for fault in reader.faults))
    kept = {"deepspeed_keys": reader.keys, "stated_in_config": sorted(reader.stated)}
    stated = Source(str(path), "config", reader.stated | kept)
    implied = Source(f"DeepSpeed's defaults for {path}", "preset", reader.implied, holds_defaults=True)
    warnings = [f"In {path}, {warning}." for warning in reader.warnings]
    return UserConfig(stated, implied, warnings)


def read_keys(config: dict[str, Any]) -> tuple[dict[str, Any], list[str], list[str]]:
    """Return the keys that the config holds besides the job's options, its faults, and its warnings."""
    reader = _Reader(config)
    return reader.keys, reader.faults, reader.warnings


def parse_config(path: Path) -> dict[str, Any]:
    import hjson

    text = read_small_file(path, "DeepSpeed config")
    try:
        config = hjson.loads(text, object_pairs_hook=lambda pairs: without_duplicates(pairs, path))
    except hjson.HjsonDecodeError as error:
        unclosed = " It has more { than }." if text.count("{") > text.count("}") else ""
        raise Refusal(f"{path} cannot be parsed at line {error.lineno}: {error.msg}.{unclosed}") from None
    except (ValueError, IndexError, OverflowError, RecursionError):
        last = text.count("\n") + 1
        raise Refusal(
            f"{path} cannot be parsed: it ends at line {last} inside a value, or has one out of range."
        ) from None
    if not isinstance(config, dict) or not config:
        raise Refusal(f"{path} holds no settings. A DeepSpeed config is one JSON object.")
    return config


class _Reader:
    def __init__(self, config: dict[str, Any]) -> None:
        self.stated: dict[str, Any] = {}
        self.implied: dict[str, Any] = {}
        self.faults: list[str] = []
        self.warnings: list[str] = []
        self.keys = schema.conform(self._modernised(config), schema.TOP_LEVEL, self.faults)
        self._check_top_level()
        for key, name in renamed_by("deepspeed").items():
            self._state(name, self.keys.pop(key, "auto"))
        self._state("grad_dtype", self.keys.get("data_types", {}).pop("grad_accum_dtype", "auto"))
        self._read_precision()
        self._read_zero()
        self._read_optimizer()
        self._read_scheduler()
        self.keys = {key: value for key, value in self.keys.items() if value != {}}

    def _state(self, name: str, value: Any) -> None:
        if value != "auto":
            self.stated[name] = value

    def _modernised(self, config: dict[str, Any]) -> dict[str, Any]:
        if "bfloat16" in config:
            if "bf16" in config:
                self.faults.append("bfloat16 is the old name of bf16, and both are there")
            config["bf16"] = config.pop("bfloat16")
        if isinstance(zero := config.get("zero_optimization"), int):
            config["zero_optimization"] = {"stage": int(zero)}
        # This was a top-level key in the days of `"zero_optimization": true`.
        if "allgather_size" in config and isinstance(zero := config.get("zero_optimization"), dict):
            zero.setdefault("allgather_bucket_size", config.pop("allgather_size"))
        return config

    def _check_top_level(self) -> None:
        for key in [key for key in self.keys if key not in schema.TOP_LEVEL]:
            value = self.keys[key]
            enabled = value.get("enabled", True) if isinstance(value, dict) else value
            if key not in schema.REMOVED:
                self.warnings.append(f"DeepSpeed ignores the unknown key {brief(key)}{nearest(key, schema.TOP_LEVEL)}")
            elif enabled in (False, None, "auto"):
                self.warnings.append(f"{key} is left out: it is off, and DeepSpeed no longer accepts it")
                del self.keys[key]
            else:
                self.faults.append(f"{key} has been removed from DeepSpeed, so take it out")
        for path, value in schema.leaves(self.keys):
            items = value if isinstance(value, list) else [value]
            if any(isinstance(item, float) and not math.isfinite(item) for item in items):
                self.faults.append(f"{path} is not a finite number")

    def _read_precision(self) -> None:
        enabled = {name: self.keys[name].pop("enabled", False) for name in ("bf16", "fp16") if name in self.keys}
        chosen = [name for name, value in enabled.items() if value is True]
        if len(chosen) > 1:
            self.faults.append("bf16 and fp16 are both enabled, so turn one off")
        elif chosen:
            self.stated["precision"] = chosen[0]
        elif enabled and "auto" not in enabled.values():
            self.stated["precision"] = "fp32"
        elif not enabled or enabled.get("bf16") is False:
            self.implied["precision"] = "fp32"

    def _read_zero(self) -> None:
        zero = self.keys.get("zero_optimization", {})
        stage = zero.pop("stage", None)
        if stage is None:
            self.implied["zero"] = 0
        else:
            self._state("zero", stage)
        pin: dict[str, Any] = {}
        if "cpu_offload_use_pin_memory" in zero:
            pin["pin_memory"] = zero.pop("cpu_offload_use_pin_memory")
        offloaded = []
        for old, new, least in (("cpu_offload", "offload_optimizer", 1), ("cpu_offload_param", "offload_param", 3)):
            if zero.pop(old, False) is True:
                zero.setdefault(new, {"device": "cpu", **pin})
            if zero.get(new, {}).get("device", "none") in ("none", "auto"):
                zero.pop(new, None)
            elif stage != "auto" and (stage or 0) < least:
                self.warnings.append(f"{new} is left out: DeepSpeed ignores it below stage {least}")
                del zero[new]
            else:
                offloaded.append(new)
        if offloaded:
            self.stated["offload"] = "all" if "offload_param" in offloaded else "optimizer"
        if offloaded == ["offload_param"]:
            self.warnings.append("offload_param alone becomes --offload all, which offloads the optimizer too")

    def _named_block(self, key: str, known: tuple[str, ...]) -> dict[str, Any] | None:
        """Return the parameters of the optimizer or scheduler, and put its type in DeepSpeed's own spelling."""
        block = self.keys.get(key)
        if not block:
            return None
        spellings = {name.lower(): name for name in known}
        name = block.get("type", "")
        if name.lower() not in spellings:
            self.faults.append(f"{key}.type {brief(name)} is not one that DeepSpeed has{nearest(name, known)}")
            return None
        block["type"] = spellings[name.lower()]
        parameters: dict[str, Any] = block.setdefault("params", {})
        valid = schema.PARAMETERS.get(block["type"], "").split()
        for parameter, value in parameters.items():
            if valid and parameter not in valid:
                self.faults.append(f"{key}.params.{parameter} is not a parameter of {name}{nearest(parameter, valid)}")
            if isinstance(value, str) and value != "auto" and not parameter.endswith(("_type", "_method", "_dtype")):
                parameters[parameter] = schema.conform(
                    {parameter: value}, {parameter: float}, self.faults, f"{key}.params."
                ).get(parameter)
        return parameters

    def _read_optimizer(self) -> None:
        parameters = self._named_block("optimizer", schema.OPTIMIZERS)
        if parameters is None:
            return
        clip = parameters.pop("max_grad_norm", "auto")
        if clip != "auto" and self.stated.setdefault("clip", clip) != clip:
            self.warnings.append(f"gradient_clipping replaces the optimizer's max_grad_norm of {clip}")
        for name, default in {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}.items():
            if name not in parameters:
                self.implied[name] = default
        for name in ADAM_SETTINGS:
            if name in parameters or name == "lr" or self.keys["optimizer"]["type"] in ("Adam", "AdamW"):
                self._state(name, parameters.get(name, "auto"))
                parameters[name] = "auto"

    def _read_scheduler(self) -> None:
        parameters = self._named_block("scheduler", schema.SCHEDULERS)
        if parameters is None:
            return
        kind = self.keys["scheduler"]["type"]
        if kind not in SCHEDULES:
            return
        self.stated["schedule"] = SCHEDULES[kind]
        if "warmup_num_steps" not in parameters:
            self.implied["warmup_steps"] = 1000
        mapped = {"warmup_num_steps": "warmup_steps"}
        if kind != "WarmupCosineLR":
            mapped["warmup_max_lr"] = "lr"
        if kind != "WarmupLR":
            mapped["total_num_steps"] = "decay_steps"
        for key, name in mapped.items():
            self._state(name, parameters.get(key, "auto"))
            parameters[key] = "auto"
        if kind == "WarmupDecayLR":
            floor = parameters.get("warmup_min_lr", 0)
            self.stated["min_lr"] = 0 if floor == "auto" else floor
            parameters["warmup_min_lr"] = "auto"
        if kind == "WarmupCosineLR":
            # A ratio follows --lr, so it stays a ratio; the job's min_lr is derived from it.
            parameters.setdefault("cos_min_ratio", 1e-4)
