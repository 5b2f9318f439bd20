"""Lists the keys of a DeepSpeed config, to check one without importing DeepSpeed. A test keeps them in step."""

from collections.abc import Iterator
from typing import Any

from launcher.problems import brief, nearest


def _keys(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


def _with_stage3_spellings(keys: dict[str, Any]) -> dict[str, Any]:
    return keys | {f"stage3_{name}": kind for name, kind in keys.items()}


_OFFLOAD = {"device": ("cpu", "nvme", "none"), "nvme_path": str, "buffer_count": int, "pin_memory": bool}
ZERO: dict[str, Any] = {
    "stage": int,
    **_keys(int, "reduce_bucket_size allgather_bucket_size sub_group_size zero_hpz_partition_size"),
    **_keys(
        bool,
        """contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions overlap_comm
        compute_grad_norm retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint cpu_offload
        cpu_offload_param cpu_offload_use_pin_memory stage3_gather_fp16_weights_on_model_save ignore_unused_parameters
        legacy_stage1 round_robin_gradients parameter_alignment zero_quantized_weights zero_quantized_gradients
        zero_quantized_nontrainable_weights memory_efficient_linear pipeline_loading_checkpoint override_module_apply
        log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory""",
    ),
    **_with_stage3_spellings(
        _keys(int, "prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters")
        | _keys(int, "max_reuse_distance module_granularity_threshold")
        | _keys(bool, "gather_16bit_weights_on_model_save use_all_reduce_for_fetch_params allgather_sequential")
    ),
    **_keys(dict, "zenflow reflow leaf_module"),
    "offload_param": _OFFLOAD | _keys(int, "buffer_size max_in_cpu"),
    "offload_optimizer": _OFFLOAD
    | _keys(bool, "pipeline_read pipeline_write fast_init super_offload")
    | _keys(float, "ratio cpuadam_cores_perc"),
}
BF16 = _keys(
    bool, "enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states"
)
FP16 = {
    **_keys(bool, "enabled auto_cast consecutive_hysteresis fp16_master_weights_and_grads"),
    **_keys(int, "initial_scale_power loss_scale_window hysteresis min_loss_scale"),
    "loss_scale": float,
}
TOP_LEVEL: dict[str, Any] = {
    "zero_optimization": ZERO,
    "bf16": BF16,
    "fp16": FP16,
    "optimizer": {"type": str, "params": dict, "legacy_fusion": bool},
    "scheduler": {"type": str, "params": dict},
    **_keys(int, "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps steps_per_print"),
    **_keys(float, "gradient_clipping gradient_predivide_factor"),
    **_keys(str, "communication_data_type seq_parallel_communication_data_type gradient_allreduce_op log_level"),
    **_keys(
        bool,
        """prescale_gradients wall_clock_breakdown memory_breakdown dump_state disable_allgather dataloader_drop_last
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer managed_gradient_accumulation disable_python_gc
        use_data_before_expert_parallelism""",
    ),
    **_keys(
        dict,
        """activation_checkpointing aio autotuning checkpoint comet comms_logger compile csv_monitor data_efficiency
        data_types datastates expert_parallel flops_profiler hybrid_engine pipeline tensor_parallel tensorboard timers
        torch_autocast wandb weight_quantization""",
    ),
    # Their values are checked only for a job that runs on DeepSpeed.
    **_keys(None, "quantization datastates_ckpt deterministic_mode vocabulary_size"),
    **_keys(None, "sequence_parallel_size data_parallel_size"),
}
REMOVED = (
    *("amp", "compression_training", "curriculum_learning", "eigenvalue", "elasticity", "graph_harvesting", "nebula"),
    *("progressive_layer_drop", "quantize_training", "sparse_attention", "sparse_gradients"),
)
# DeepSpeed's own optimizers come first, then those that it looks up in torch.optim.
OPTIMIZERS = (
    *("Adam", "AdamW", "Adagrad", "Lamb", "Lion", "Muon", "MuAdam", "MuAdamW", "MuSGD"),
    *("SGD", "Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"),
)
SCHEDULERS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest")
_WARMUP = "warmup_num_steps warmup_type last_batch_iteration"
# These optimizers' and schedulers' numbers become our settings. `values.py` checks the parameters of others.
PARAMETERS = {
    **dict.fromkeys(
        ("Adam", "AdamW"),
        """lr betas eps weight_decay max_grad_norm torch_adam adam_w_mode bias_correction amsgrad set_grad_none
        fp32_optimizer_states fused foreach""",
    ),
    "WarmupLR": f"{_WARMUP} warmup_min_lr warmup_max_lr",
    "WarmupDecayLR": f"{_WARMUP} warmup_min_lr warmup_max_lr total_num_steps",
    "WarmupCosineLR": f"{_WARMUP} warmup_min_ratio cos_min_ratio total_num_steps",
}
_WANTED = {int: "a whole number of 0 or more", float: "a number of 0 or more", bool: "true or false", str: "text"}


def leaves(section: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted path."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{path}{key}.")
        else:
            yield f"{path}{key}", value


def put(section: dict[str, Any], path: str, value: Any) -> None:
    """Set the value at a dotted path, such as `leaves` yields."""
    *blocks, key = path.split(".")
    for name in blocks:
        section = section.setdefault(name, {})
    section[key] = value


def conform(section: dict[str, Any], schema: dict[str, Any], faults: list[str], path: str = "") -> dict[str, Any]:
    """Return the section with each value in its proper type. A bad value is left out and described in `faults`."""
    conformed = {}
    for key, value in section.items():
        kind = schema.get(key)
        if kind is None and path:
            faults.append(f"{path}{key} is not a DeepSpeed key{nearest(key, schema)}")
        elif kind is None or (value == "auto" and not _is_section(kind)):
            conformed[key] = value
        elif isinstance(kind, dict) and isinstance(value, dict):
            conformed[key] = conform(value, kind, faults, f"{path}{key}.")
        elif value is not None:
            try:
                conformed[key] = _convert(value, kind)
            except (ValueError, TypeError, OverflowError):
                faults.append(describe_bad_value(f"{path}{key}", value, kind))
    return conformed


def describe_bad_value(path: str, value: Any, kind: Any) -> str:
    if _is_section(kind):
        wanted = "an object"
    elif isinstance(kind, tuple):
        wanted = f"one of {', '.join(kind)}"
    else:
        wanted = _WANTED[kind]
    is_placeholder = isinstance(value, str) and (value.isupper() or value.startswith(("$", "<", "%")))
    if is_placeholder:
        return f"{path} must be {wanted}, not {brief(value.rstrip(','))}, which looks like an unfilled placeholder"
    return f"{path} must be {wanted}, not {brief(value)}"


def _is_section(kind: Any) -> bool:
    return kind is dict or isinstance(kind, dict)


def _convert(value: Any, kind: Any) -> Any:
    if kind is bool:
        word = str(value).lower().rstrip(",")
        if word in ("true", "false", "0", "1"):
            return word in ("true", "1")
    if kind in (int, float) and not isinstance(value, bool):
        number = value if isinstance(value, int) else float(value)
        if 0 <= number < float("inf") and (kind is float or number == int(number)):
            return number if kind is float else int(number)
    if isinstance(kind, tuple) and value in kind:
        return value
    if kind in (str, dict) and isinstance(value, kind):
        return value
    raise ValueError
