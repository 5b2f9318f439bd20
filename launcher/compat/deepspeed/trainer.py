"""Finds the keys of a DeepSpeed config that would break the built-in trainer, or that have no effect on it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from launcher.compat.deepspeed.optimizer import has_bf16_optimizer
from launcher.compat.deepspeed.values import DTYPE_NAMES, is_on
from launcher.job.spec import Job
from launcher.problems import Problem, brief


class _Limit(NamedTuple):
    # The dotted path of a key, or of a whole section.
    path: str
    is_hit: Callable[[Job, Any], bool]
    reason: str


def _other_than(*harmless: Any) -> Callable[[Job, Any], bool]:
    return lambda _, value: value not in harmless


def _switched_on(job: Job, value: Any) -> bool:
    return is_on(value)


def _on_at_stage_3(job: Job, value: Any) -> bool:
    return job.zero == 3 and is_on(value)


def _on_in_a_split_pipeline(job: Job, value: Any) -> bool:
    return job.pp > 1 and job.mp > 1 and is_on(value)


def _off_with_spread_experts(job: Job, value: Any) -> bool:
    return job.ep > 1 and job.zero > 0 and value != "auto" and not is_on(value)


def _gathers_whole_model(job: Job, threshold: Any) -> bool:
    """Return whether ZeRO 3 would gather the whole model at once.

    DeepSpeed does so for a module with at most `threshold` parameters for each layer inside it.
    """
    parameters = job.model_spec.parameters // job.mp
    return job.zero == 3 and parameters <= 10**9 and parameters // job.model_spec.module_count <= threshold


def _autocasts_to_fp16(job: Job, value: Any) -> bool:
    dtype = job.deepspeed_keys["torch_autocast"].get("dtype")
    return is_on(value) and (dtype not in DTYPE_NAMES["bf16"] or job.precision == "fp16")


def _cannot_keep_fp32(job: Job, modules: Any) -> bool:
    return bool(modules) and job.precision != "fp32" and (job.zero < 3 or job.offload == "all")


_ZERO = "zero_optimization"
_MASTERS = "it takes the fp32 master weights out of the trainer's reach"
_STEP = "it takes the optimizer's step out of the trainer's hands"
_LAYERS = "it works on layers that the trainer's model does not have"
_QUANTIZED = "quantized messages change the loss"
_EXPERTS = "DeepSpeed then cannot reduce the gradients of experts that --ep spreads"
_LIMITS = (
    _Limit(f"{_ZERO}.contiguous_gradients", _off_with_spread_experts, _EXPERTS),
    _Limit(f"{_ZERO}.reduce_scatter", _off_with_spread_experts, _EXPERTS),
    _Limit(f"{_ZERO}.offload_optimizer.device", _other_than("cpu"), _MASTERS),
    _Limit(f"{_ZERO}.offload_param.device", _other_than("cpu"), _MASTERS),
    _Limit(f"{_ZERO}.offload_optimizer.ratio", _other_than(1), _MASTERS),
    _Limit(f"{_ZERO}.offload_optimizer.super_offload", _switched_on, _STEP),
    _Limit(f"{_ZERO}.compute_grad_norm", _other_than(True), "the trainer reports the norm"),
    _Limit(f"{_ZERO}.zenflow", _other_than(), _STEP),
    _Limit(f"{_ZERO}.reflow", _other_than(), _STEP),
    _Limit(f"{_ZERO}.zero_quantized_weights", _on_at_stage_3, _QUANTIZED),
    _Limit(f"{_ZERO}.zero_quantized_nontrainable_weights", _on_at_stage_3, _QUANTIZED),
    _Limit(f"{_ZERO}.zero_quantized_gradients", _on_at_stage_3, _QUANTIZED),
    _Limit(
        f"{_ZERO}.zero_hpz_partition_size",
        lambda job, size: job.zero == 3 and job.mp > 1 and size > 1,
        "it mixes the shards of different tensor ranks",
    ),
    _Limit(f"{_ZERO}.module_granularity_threshold", _gathers_whole_model, "it makes the whole model one unit"),
    _Limit(f"{_ZERO}.stage3_module_granularity_threshold", _gathers_whole_model, "it makes the whole model one unit"),
    _Limit("fp16.fp16_master_weights_and_grads", _switched_on, _MASTERS),
    _Limit("bf16.bf16_master_weights_and_grads", _switched_on, _MASTERS),
    _Limit("bf16.bf16_optimizer_states", _switched_on, _MASTERS),
    _Limit("tensor_parallel.autotp_size", _other_than(0, 1), "the trainer has its own tensor parallelism, --mp"),
    _Limit("sequence_parallel_size", _other_than(1), "the trainer has its own, --cp"),
    _Limit("managed_gradient_accumulation", _other_than(True), _STEP),
    _Limit(
        "gradient_allreduce_op",
        lambda job, operation: job.layout.data_ranks > 1 and operation.lower() == "sum",
        "the gradients would be dp times too large",
    ),
    _Limit(
        "optimizer.type",
        lambda job, name: name == "Muon" and has_bf16_optimizer(job),
        "at ZeRO 1 in bf16, Muon needs --grad-dtype bf16",
    ),
    _Limit("torch_autocast.enabled", _autocasts_to_fp16, "in fp16 it brings a loss scale of its own"),
    _Limit("data_types.keep_in_fp32_modules", _cannot_keep_fp32, "that needs ZeRO 3 without parameter offload"),
    _Limit("pipeline.pipe_partitioned", _on_in_a_split_pipeline, "the trainer's stages pass on whole tensors"),
    _Limit("pipeline.grad_partitioned", _on_in_a_split_pipeline, "the trainer's stages pass on whole tensors"),
    _Limit(
        "pipeline.activation_checkpoint_interval",
        lambda job, interval: job.pp > 1 and bool(interval),
        "the trainer recomputes by --recompute",
    ),
    _Limit("quantization.subchannel.enabled", _switched_on, _LAYERS),
    _Limit("data_efficiency.data_routing.random_ltd.enabled", _switched_on, _LAYERS),
    _Limit("datastates_ckpt", _other_than(), "the trainer writes its own checkpoints"),
)
# Only a script can use these sections. Each has what the trainer does in its place.
_WITHOUT_EFFECT = {
    "activation_checkpointing": "follows --recompute",
    "compile": "follows --compile",
    "checkpoint": "writes its own checkpoints",
    "data_efficiency": "reads its own data",
    "autotuning": "is tuned by --auto",
    "hybrid_engine": "does not generate",
    "expert_parallel": "follows --experts and --ep",
    "weight_quantization": "does not quantize",
}


def check_trainer_keys(job: Job) -> Iterator[Problem]:
    for limit in _LIMITS:
        *sections, key = limit.path.split(".")
        holder = job.deepspeed_keys
        for name in sections:
            holder = holder[name] if isinstance(holder.get(name), dict) else {}
        if holder.get(key, "auto") != "auto" and limit.is_hit(job, holder[key]):
            yield Problem(
                f"The built-in trainer cannot run with {limit.path} = {brief(holder[key])} from "
                f"{job.deepspeed_config}: {limit.reason}. Take it out, or bring your own trainer with --script."
            )


def advise_on_trainer_keys(job: Job) -> Iterator[str]:
    keys, source = job.deepspeed_keys, job.deepspeed_config
    for section, instead in _WITHOUT_EFFECT.items():
        if section in keys:
            yield f"{section} in {source} has no effect on the built-in trainer, which {instead}."
    if job.precision == "fp32" and is_on(keys.get("torch_autocast", {}).get("enabled")):
        yield f"torch_autocast in {source} has the job compute in bf16, although its weights are fp32."
