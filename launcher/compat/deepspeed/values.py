"""Lists the values that DeepSpeed takes for the keys that we only pass on. A test compares them with DeepSpeed's."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from launcher.problems import brief, nearest


class Value(NamedTuple):
    wanted: str
    accepts: Callable[[Any], bool]


class Section(NamedTuple):
    keys: Mapping[str, "Value | Section"]
    # DeepSpeed ignores unknown keys in its older sections, and refuses them in the others.
    is_closed: bool = True


def is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")


def _is_number(value: Any) -> bool:
    try:
        return not isinstance(value, bool) and math.isfinite(float(value))
    except (TypeError, ValueError, OverflowError):
        return False


def _is_whole(value: Any) -> bool:
    if isinstance(value, str):
        return _is_number(value) and value.removeprefix("-").isdecimal()
    return _is_number(value) and value == int(value)


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _one_of(*words: Any) -> Value:
    return Value(f"one of {', '.join(map(str, words))}", lambda value: value in words)


def _in_any_case(*words: str) -> Value:
    return Value(f"one of {', '.join(words)}", lambda value: isinstance(value, str) and value.lower() in words)


def _or_null(kind: Value) -> Value:
    return Value(kind.wanted, lambda value: value is None or kind.accepts(value))


def _each(kind: Value | Section, names: str) -> dict[str, Value | Section]:
    return dict.fromkeys(names.split(), kind)


def _open(**keys: Value | Section) -> Section:
    return Section(keys, is_closed=False)


SWITCH = Value("true or false", lambda value: is_on(value) or str(value).lower() in ("false", "0", "no", "off"))
WHOLE = Value("a whole number", _is_whole)
POSITIVE = Value("a whole number above 0", lambda value: _is_whole(value) and int(value) > 0)
COUNT = Value("a whole number above 0, without quotes", lambda value: type(value) is int and value > 0)
SHARE = Value("a number from 0 to 1", lambda value: _is_number(value) and 0 <= float(value) <= 1)
TEXT = Value("text", lambda value: isinstance(value, str))
NAME = Value("text that is not empty", lambda value: isinstance(value, str) and value != "")
TEXTS = Value("a list of texts", _is_texts)
LIST = Value("a list", lambda value: isinstance(value, list))
OBJECT = Value("an object", lambda value: isinstance(value, dict))
NOTHING = Value("left out", lambda value: value is None)
ANYTHING = Value("", lambda value: True)
DTYPE_NAMES = {
    "fp32": ("fp32", "float32", "float", "torch.float32"),
    "fp16": ("fp16", "float16", "half", "torch.float16"),
    "bf16": ("bf16", "bfloat16", "torch.bfloat16"),
}
_DTYPE = Value("fp32, fp16 or bf16", lambda value: any(value in names for names in DTYPE_NAMES.values()))
_PASSES = ("z1", "z3", "autosp", "autotp")

_ZENFLOW = {
    "topk_ratio": Value("a number between 0 and 1", lambda value: _is_number(value) and 0 < float(value) < 1),
    "select_strategy": _one_of("step", "epoch"),
    **_each(COUNT, "select_interval update_interval"),
    **_each(SWITCH, "overlap_step offload"),
    **_each(SHARE, "auto_ratio pt_reserved_cores_perc"),
    "full_warm_up_rounds": WHOLE,
    "steps_per_epoch": _or_null(WHOLE),
}
_REFLOW = {
    **_each(SWITCH, "enable_cpu_affinity pin_main_thread"),
    **_each(POSITIVE, "main_thread_cores h2d_chunk_size_mib"),
    **_each(_or_null(POSITIVE), "num_threads bucketwise_cores_per_worker"),
    **_each(_or_null(POSITIVE), "state_update_cores state_update_backward_cores"),
    **_each(_one_of("logical", "physical"), "main_thread_core_type worker_core_type"),
    "bucketwise_worker_affinity": _one_of("task", "thread"),
}
_LEAF_NAMES = Value("text or a list of texts", lambda value: isinstance(value, str) or _is_texts(value))
_COMPILE = {
    **_each(
        SWITCH,
        """deepcompile autoep_non_moe free_activation offload_activation offload_activation_pin_memory double_buffer
        offload_opt_states symmetric_memory debug_log offload_parameters sync_before_reduce sync_after_reduce
        sync_before_allgather sync_after_allgather keep_int_input_tensors keep_all_input_tensors""",
    ),
    "free_activation_threshold": WHOLE,
    "passes": _or_null(
        Value(f"a list of {', '.join(_PASSES)}", lambda value: _is_texts(value) and set(value) <= set(_PASSES))
    ),
}
_TENSOR_GROUP = Section({**_each(WHOLE, "tp_size tp_grain_size"), **_each(ANYTHING, "mpu tp_group")})
_TENSOR_PARALLEL = {
    "autotp_size": Value("a whole number, without quotes", lambda value: type(value) is int and value >= 0),
    **_each(SWITCH, "tp_overlap_comm vocab_parallel_embedding keep_module_on_host"),
    **_each(SWITCH, "replace_with_kernel_inject kernel_inject"),
    **_each(_TENSOR_GROUP, "tp tensor_parallel"),
    # DeepSpeed wants a torch.dtype object here, which no file can hold.
    "dtype": Value("left out", lambda value: False),
    "vocab_parallel_lm_head": _or_null(SWITCH),
    "vocab_parallel_ce_backend": _one_of("torch", "liger", "fused_linear"),
    "injection_policy_tuple": _or_null(LIST),
    "partition_config": _or_null(OBJECT),
    "preset_model": _or_null(TEXT),
}
_FILE_MONITOR = Section({"enabled": SWITCH, **_each(TEXT, "output_path job_name")})
_COMET = {
    "enabled": SWITCH,
    "samples_log_interval": WHOLE,
    "online": _or_null(SWITCH),
    **_each(_or_null(TEXT), "project workspace api_key experiment_name experiment_key mode"),
}
_HYBRID_ENGINE = {
    **_each(SWITCH, "enabled release_inference_cache pin_parameters enable_graph_capture enable_cuda_graph"),
    **_each(WHOLE, "inference_tp_size tp_gather_partition_size"),
    "max_out_tokens": POSITIVE,
}
_PRODUCT = {
    "format": _one_of("e4m3", "e5m2", "int8", "none"),
    "block_size": _one_of(0, 32, 64, 128, 256),
    "hadamard_size": _one_of(0, 2, 4, 8, 16, 32, 64, 128, 256),
    "stochastic_rounding": SWITCH,
}
_SUBCHANNEL = {
    "enabled": SWITCH,
    **_each(TEXTS, "modules exclude_modules"),
    **_each(Section(_PRODUCT), "forward dx dw"),
}
_WEIGHT_QUANTIZATION = {
    "enabled": SWITCH,
    "q_type": _one_of("symmetric", "asymmetric"),
    **_each(WHOLE, "num_bits q_groups"),
    **_each(OBJECT, "quantized_initialization post_init_quant"),
}
_WRITER = _open(type=_in_any_case("mock", "python", "fast"), data_parallel=_in_any_case("replica", "socket", "machine"))

CONFIG = _open(
    zero_optimization=_open(
        reduce_bucket_size=POSITIVE,
        offload_optimizer=_open(ratio=SHARE, cpuadam_cores_perc=SHARE),
        zenflow=Section(_ZENFLOW),
        reflow=Section(_REFLOW),
        leaf_module=Section(_each(_LEAF_NAMES, "classes names name_suffixes")),
    ),
    **_each(_in_any_case("fp32", "fp16", "bf16"), "communication_data_type seq_parallel_communication_data_type"),
    gradient_allreduce_op=_in_any_case("mean", "sum"),
    log_level=_in_any_case("debug", "info", "warning", "error", "critical"),
    deterministic_mode=Value("true or false, without quotes", lambda value: isinstance(value, bool)),
    **_each(COUNT, "sequence_parallel_size data_parallel_size"),
    vocabulary_size=_or_null(Value("a number", lambda value: type(value) in (int, float))),
    compile=Section(_COMPILE),
    tensor_parallel=Section(_TENSOR_PARALLEL),
    comms_logger=Section({**_each(SWITCH, "enabled prof_all verbose debug"), "prof_ops": LIST}),
    tensorboard=_FILE_MONITOR,
    csv_monitor=_FILE_MONITOR,
    wandb=Section({"enabled": SWITCH, "project": TEXT, **_each(_or_null(TEXT), "group team")}),
    comet=Section(_COMET),
    timers=_open(throughput=Section(_each(SWITCH, "enabled synchronized"))),
    hybrid_engine=Section(_HYBRID_ENGINE),
    quantization=Section({"subchannel": Section(_SUBCHANNEL)}),
    weight_quantization=Section(_WEIGHT_QUANTIZATION),
    torch_autocast=_open(dtype=_DTYPE, lower_precision_safe_modules=TEXTS),
    data_types=_open(param_dtype=_or_null(_DTYPE), buffer_dtype=_or_null(_DTYPE), keep_in_fp32_modules=TEXTS),
    checkpoint=_open(
        tag_validation=_in_any_case("warn", "ignore", "fail"),
        parallel_write=_open(pipeline_stage=_one_of(True, False)),
        writer=_WRITER,
    ),
    flops_profiler=_open(enabled=_one_of(True, False)),
    autotuning=_open(results_dir=NAME, exps_dir=NAME),
    expert_parallel=_open(load_balance_coeff=NOTHING),
)

_TORCH = "lr foreach maximize"
# The parameters of Adam and the warm-up schedulers become our settings, so they are checked as the file is read.
PARAMETERS = {
    "SGD": f"{_TORCH} momentum dampening weight_decay nesterov differentiable fused",
    "Adadelta": f"{_TORCH} rho eps weight_decay capturable differentiable",
    "Adafactor": f"{_TORCH} beta2_decay eps d weight_decay",
    "Adamax": f"{_TORCH} betas eps weight_decay capturable differentiable",
    "ASGD": f"{_TORCH} lambd alpha t0 weight_decay capturable differentiable",
    "NAdam": f"{_TORCH} betas eps weight_decay momentum_decay decoupled_weight_decay capturable differentiable",
    "RAdam": f"{_TORCH} betas eps weight_decay decoupled_weight_decay capturable differentiable",
    "RMSprop": f"{_TORCH} alpha eps weight_decay momentum centered capturable differentiable",
    "Rprop": f"{_TORCH} etas step_sizes capturable differentiable",
    "Adagrad": f"{_TORCH} lr_decay weight_decay initial_accumulator_value eps differentiable fused"
    " amsgrad fp32_optimizer_states",
    "Lion": "lr betas weight_decay set_grad_none fp32_optimizer_states",
    "Lamb": "lr bias_correction betas eps eps_inside_sqrt weight_decay max_coeff min_coeff amsgrad",
    "OneCycle": """cycle_min_lr cycle_max_lr decay_lr_rate cycle_first_step_size cycle_second_step_size
        cycle_first_stair_count cycle_second_stair_count decay_step_size cycle_momentum cycle_min_mom cycle_max_mom
        decay_mom_rate last_batch_iteration""",
    "LRRangeTest": """lr_range_test_min_lr lr_range_test_step_size lr_range_test_step_rate lr_range_test_staircase
        last_batch_iteration""",
}


def faults_in(values: Mapping[str, Any], section: Section = CONFIG, path: str = "") -> Iterator[str]:
    for key, value in values.items():
        kind = section.keys.get(key)
        # What is "auto" is filled in or left out as the config is rendered.
        if value == "auto" or (kind is None and not section.is_closed):
            continue
        if kind is None:
            # A section has few keys, so even a loose match is a good hint.
            yield f"{path}{key} is not a DeepSpeed key{nearest(key, section.keys, likeness=0.6)}"
        elif isinstance(kind, Value):
            if not kind.accepts(value):
                yield f"{path}{key} must be {kind.wanted}, not {brief(value)}"
        elif isinstance(value, dict):
            yield from faults_in(value, kind, f"{path}{key}.")
        elif not (value is None and kind is _WRITER):
            yield f"{path}{key} must be an object, not {brief(value)}"


def unknown_parameters(values: Mapping[str, Any]) -> Iterator[str]:
    for key in ("optimizer", "scheduler"):
        block = values.get(key, {})
        valid = PARAMETERS.get(block.get("type"), "").split()
        for name in block.get("params", ()):
            if valid and name not in valid:
                yield f"{key}.params.{name} is not a parameter of {block['type']}{nearest(name, valid)}"
