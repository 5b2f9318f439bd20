"""Reads an accelerate config. What it says about the job becomes settings, and it is kept as `accelerate_keys`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from launcher.compat.accelerate import schema
from launcher.compat.accelerate.rules import engine_settings, grid_sizes
from launcher.job.settings import Source
from launcher.job.yamlfile import read_yaml
from launcher.problems import Refusal, brief, nearest

_SAID_BY_FILE = (
    *("gradient_accumulation_steps", "gradient_clipping", "zero_stage", "offload_optimizer_device", "mixed_precision"),
    *("offload_param_device", "offload_param_nvme_path", "offload_optimizer_nvme_path", "zero3_save_16bit_model"),
)


class AccelerateConfig(NamedTuple):
    stated: Source
    # These are values that accelerate would assume, and a port that it would give up if it were in use.
    implied: Source
    warnings: list[str]


def read_accelerate_config(path: Path, *, places_nodes: bool) -> AccelerateConfig:
    """Read and check the config. `places_nodes` is False if a hostfile or a scheduler says where the nodes are."""
    faults: list[str] = []
    warnings: list[str] = []
    keys = _conform_all(_modernised(read_yaml(path, "accelerate config")), faults, warnings)
    if not faults:
        faults += _contradictions(keys)
    if faults:
        raise Refusal(*(f"In {path}, {fault}." for fault in faults))
    if keys["distributed_type"] == "NO" and keys.get("num_processes", 1) > 1:
        warnings.append("num_processes is skipped, as distributed_type NO runs one process")
        keys |= {"num_processes": 1, "num_machines": 1}
    stated = engine_settings(keys) | _sizes(keys) | {"accelerate_keys": keys}
    implied: dict[str, Any] = {}
    if "deepspeed_config" not in stated:
        implied["precision"] = "fp32"
    if stated["backend"] == "deepspeed" and not stated.keys() & {"zero", "deepspeed_config"}:
        implied["zero"] = 2
    is_spread = keys.get("num_machines", 1) > 1
    if keys.get("enable_cpu_affinity"):
        warnings.append("enable_cpu_affinity has no effect, as under accelerate. Use --env ACCELERATE_CPU_AFFINITY=1")
    port = keys.get("main_process_port")
    if is_spread and places_nodes:
        stated |= _placement(keys)
    elif port:
        implied["port"] = port
    if is_spread and not places_nodes and keys.get("main_process_ip"):
        warnings.append("machine_rank and main_process_ip are skipped, as gptlaunch starts every node itself")
    return AccelerateConfig(
        Source(str(path), "config", stated),
        Source(f"accelerate's defaults for {path}", "preset", implied, holds_defaults=True),
        [f"In {path}, {warning}." for warning in warnings],
    )


def _modernised(config: dict[str, Any]) -> dict[str, Any]:
    if config.pop("fp16", False) is True:
        config.setdefault("mixed_precision", "fp16")
    if "dynamo_backend" in config:
        config["dynamo_config"] = {"dynamo_backend": config.pop("dynamo_backend")}
    return config


def _conform_all(config: dict[str, Any], faults: list[str], warnings: list[str]) -> dict[str, Any]:
    blocks = {name: config.pop(name) for name in schema.BLOCKS if name in config}
    keys = _conform(config, schema.TOP_LEVEL, "", faults)
    for name, block in blocks.items():
        if not block:
            continue
        if not isinstance(block, dict):
            faults.append(f"{name} must hold indented keys, not {brief(block)}")
            continue
        prefix = schema.PREFIXES.get(name, "")
        block = {prefix + key.removeprefix(prefix): value for key, value in block.items()}
        for old, new in schema.FORGOTTEN.items():
            if block.pop(old, None):
                warnings.append(f"{old} has no effect, as under accelerate. It is now called {new}")
        # accelerate refuses an unknown key only at the top.
        for key in [key for key in block if key not in schema.BLOCKS[name] and key not in schema.UNSUPPORTED]:
            del block[key]
            hint = nearest(key, schema.BLOCKS[name])
            warnings.append(f"{brief(f'{name}.{key}')} has no effect, as under accelerate{hint}")
        keys[name] = _conform(block, schema.BLOCKS[name], f"{name}.", faults)
    return keys


def _conform(
    section: Mapping[str, Any], known: Mapping[str, schema.Parse], path: str, faults: list[str]
) -> dict[str, Any]:
    conformed = {}
    for key, raw in section.items():
        if key in schema.UNSUPPORTED:
            if raw:
                faults.append(f"{path}{key} cannot be honoured: {schema.UNSUPPORTED[key]}")
        elif key not in known:
            faults.append(f"{brief(key)} is not a key that gptlaunch knows{nearest(key, (*known, *schema.BLOCKS))}")
        elif raw not in (None, ""):
            try:
                conformed[key] = known[key](raw)
            except ValueError as wanted:
                faults.append(f"{path}{key} must be {wanted}, not {brief(raw)}")
    return conformed


def _contradictions(keys: dict[str, Any]) -> Iterator[str]:
    kind = keys.get("distributed_type")
    if kind is None:
        yield "distributed_type is missing. Add it, such as `distributed_type: MULTI_GPU`"
    for block, owner in (("deepspeed_config", "DEEPSPEED"), ("fsdp_config", "FSDP")):
        if keys.get(block) and kind not in (owner, None):
            yield f"{block} would have no effect, as distributed_type is {kind}. Make that {owner}, or remove the block"
    processes, machines = keys.get("num_processes", 0), keys.get("num_machines", 1)
    if processes % machines:
        yield f"num_processes {processes} counts all machines, and is not a multiple of num_machines {machines}"
    sizes = grid_sizes(keys)
    if sizes["cp"] > 1 and sizes["sp"] > 1:
        yield "parallelism_config has both a cp_size and an sp_size, and accelerate takes only one. Remove the other"
    deepspeed = keys.get("deepspeed_config", {})
    if "deepspeed_config_file" in deepspeed:
        doubled = [key for key in _SAID_BY_FILE if key in deepspeed or key in keys]
        if doubled:
            yield f"accelerate refuses {', '.join(doubled)} beside deepspeed_config_file. Set them in that file"
    fsdp = keys.get("fsdp_config", {})
    if fsdp.get("fsdp_cpu_ram_efficient_loading", True) and not fsdp.get("fsdp_sync_module_states", True):
        yield "fsdp_cpu_ram_efficient_loading needs fsdp_sync_module_states. Turn both on, or both off"


def _sizes(keys: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {"nodes": keys.get("num_machines", 1)}
    if "num_processes" in keys:
        settings["gpus"] = keys["num_processes"] // settings["nodes"]
    if keys.get("use_cpu") or keys["distributed_type"] == "MULTI_CPU":
        settings["device"] = "cpu"
    elif keys.get("gpu_ids", "all") != "all":
        settings["env"] = [f"CUDA_VISIBLE_DEVICES={keys['gpu_ids']}"]
    return settings


def _placement(keys: dict[str, Any]) -> dict[str, Any]:
    port = keys.get("main_process_port") or None
    if hostfile := keys.get("deepspeed_config", {}).get("deepspeed_hostfile"):
        return {"hostfile": hostfile, "port": port}
    if "main_process_ip" not in keys:
        return {}
    return {"node_rank": keys.get("machine_rank", 0), "master_addr": keys["main_process_ip"], "port": port or 29500}
