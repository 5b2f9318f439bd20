"""Finds config keys that are each valid, but that DeepSpeed refuses together or with the rest of the job."""

from collections.abc import Iterator

from launcher.compat.deepspeed.optimizer import has_bf16_optimizer, needs_cpu_adam
from launcher.compat.deepspeed.schema import leaves
from launcher.compat.deepspeed.values import DTYPE_NAMES, is_on
from launcher.job.spec import Job

_ZERO = "zero_optimization"
_OFFLOAD = f"{_ZERO}.offload_optimizer"
_NARROW_MASTERS = ("fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads")
_SECOND_SPELLINGS = {
    f"{_ZERO}.stage3_gather_fp16_weights_on_model_save": f"{_ZERO}.stage3_gather_16bit_weights_on_model_save",
    "hybrid_engine.enable_cuda_graph": "hybrid_engine.enable_graph_capture",
    "tensor_parallel.kernel_inject": "tensor_parallel.replace_with_kernel_inject",
}
_NEEDED_BESIDE = {
    "data_efficiency.data_sampling.curriculum_learning": "curriculum_metrics",
    "data_efficiency.data_sampling.dynamic_batching": "max_tokens",
}


class _Keys:
    """Holds a config's values by their dotted paths, without those that are left to us."""

    def __init__(self, job: Job) -> None:
        self.values = {path: value for path, value in leaves(job.deepspeed_keys) if value != "auto"}
        if job.offload == "none":
            self.values = {path: value for path, value in self.values.items() if not path.startswith(_OFFLOAD)}
        self.zero = job.deepspeed_keys.get(_ZERO, {})

    def is_on(self, path: str) -> bool:
        return is_on(self.values.get(path))

    def holds(self, section: str) -> bool:
        return any(path == section or path.startswith(f"{section}.") for path in self.values)


def conflicts_in(job: Job) -> Iterator[str]:
    keys = _Keys(job)
    yield from _spellings(keys)
    yield from _stages(job, keys)
    yield from _precision(job, keys)
    yield from _optimizer_and_scheduler(job, keys)
    if "reflow" in keys.zero:
        yield from _reflow(job, keys)
    if str(keys.values.get("gradient_allreduce_op")).lower() == "sum" and (
        job.zero == 3 or "zenflow" in keys.zero or keys.is_on("compile.deepcompile")
    ):
        yield "gradient_allreduce_op = sum does not go with ZeRO 3, ZenFlow or DeepCompile"
    for section, needed in _NEEDED_BESIDE.items():
        if keys.is_on(f"{section}.enabled") and not keys.holds(f"{section}.{needed}"):
            yield f"{section} is enabled, and lacks {needed}"
    for path in ("deterministic_mode", "aio.use_gds"):
        if keys.is_on(path) and job.device == "cpu":
            yield f"{path} needs a GPU"


def _spellings(keys: _Keys) -> Iterator[str]:
    pairs = {f"{_ZERO}.{name}": f"{_ZERO}.stage3_{name}" for name in keys.zero} | _SECOND_SPELLINGS
    for one, other in pairs.items():
        if one in keys.values and other in keys.values:
            yield f"{one} and {other} are two names for one key, so take one out"


def _stages(job: Job, keys: _Keys) -> Iterator[str]:
    if keys.values.get(f"{_ZERO}.compute_grad_norm") is False and job.zero not in (1, 2):
        yield f"compute_grad_norm = false needs ZeRO 1 or 2, and the stage is {job.zero}"
    if keys.values.get(f"{_OFFLOAD}.ratio", 1) < 1 and job.zero != 3:
        yield f"an offload ratio below 1 needs ZeRO 3, and the stage is {job.zero}"
    for path in (*_NARROW_MASTERS, "bf16.bf16_optimizer_states"):
        if keys.is_on(path) and job.zero == 0:
            yield f"{path} needs ZeRO"
    if keys.is_on(f"{_ZERO}.legacy_stage1") and job.zero and not has_bf16_optimizer(job):
        yield "legacy_stage1 has been removed from DeepSpeed, so take it out"
    is_odd = keys.values.get(f"{_ZERO}.allgather_bucket_size", 0) % 2
    if is_odd and job.zero in (1, 2) and not has_bf16_optimizer(job):
        yield "allgather_bucket_size must be even"
    hpz = keys.values.get(f"{_ZERO}.zero_hpz_partition_size", 1)
    if job.zero == 3 and 1 < hpz < job.world_size and job.world_size % hpz:
        yield f"zero_hpz_partition_size = {hpz} does not divide the job's {job.world_size} ranks"
    if job.zero >= 2 and keys.values.get(f"{_ZERO}.reduce_scatter", True):
        yield from _reduce_scatter(job, keys)
    has_autosp = "autosp" in (keys.values.get("compile.passes") or ())
    suits_autosp = job.zero < 2 and keys.is_on("compile.deepcompile")
    if has_autosp and keys.values.get("sequence_parallel_size", 1) > 1 and not suits_autosp:
        yield "the autosp pass needs compile.deepcompile, and ZeRO 0 or 1"


def _reduce_scatter(job: Job, keys: _Keys) -> Iterator[str]:
    remedy = f"at ZeRO {job.zero} needs {_ZERO}.reduce_scatter = false"
    if keys.is_on("prescale_gradients"):
        yield f"prescale_gradients {remedy}"
    if keys.values.get("gradient_predivide_factor", 1) != 1:
        yield f"gradient_predivide_factor {remedy}"
    if job.zero == 3 and keys.values.get("optimizer.type") == "Muon":
        yield f"Muon {remedy}"


def _precision(job: Job, keys: _Keys) -> Iterator[str]:
    if keys.is_on("bf16.bf16_optimizer_states") and not keys.is_on("bf16.bf16_master_weights_and_grads"):
        yield "bf16.bf16_optimizer_states needs bf16.bf16_master_weights_and_grads"
    for path in ("fp16.loss_scale_window", "fp16.min_loss_scale"):
        if job.precision == "fp16" and keys.values.get(path) == 0 and not keys.values.get("fp16.loss_scale"):
            yield f"{path} must be above 0 for a dynamic loss scale"
    if (dtype := keys.values.get("data_types.param_dtype")) and dtype not in DTYPE_NAMES[job.precision]:
        yield f"data_types.param_dtype is {dtype}, and the job's precision is {job.precision}"


def _optimizer_and_scheduler(job: Job, keys: _Keys) -> Iterator[str]:
    if keys.values.get("scheduler.type") == "OneCycle":
        for name in ("cycle_min_lr", "cycle_max_lr"):
            if f"scheduler.params.{name}" not in keys.values:
                yield f"the OneCycle scheduler lacks {name}"
    is_nesterov = keys.values.get("optimizer.type") == "SGD" and keys.is_on("optimizer.params.nesterov")
    if is_nesterov and not keys.values.get("optimizer.params.momentum"):
        yield "SGD's nesterov needs a momentum"
    stands_in = job.device == "cpu" and keys.values.get("optimizer.params.torch_adam") is not False
    if job.script and needs_cpu_adam(job) and (stands_in or keys.is_on("optimizer.params.torch_adam")):
        yield "this kind of offload needs DeepSpeed's own Adam, so set optimizer.params.torch_adam = false"
    is_torchs = job.device == "cpu" or keys.is_on("optimizer.params.torch_adam")
    if is_torchs and keys.values.get("optimizer.params.bias_correction") is False:
        yield "bias_correction = false needs DeepSpeed's own optimizer on a GPU"


def _reflow(job: Job, keys: _Keys) -> Iterator[str]:
    if job.zero != 3 or job.offload == "none" or keys.values.get(f"{_OFFLOAD}.ratio", 1) != 1:
        yield "reflow needs ZeRO 3, with all of the optimizer offloaded"
    if job.precision == "fp32" or job.grad_dtype != job.precision:
        yield "reflow needs 16-bit weights, and gradients of the same type"
    rivals = (f"{_OFFLOAD}.super_offload", "compile.deepcompile", "torch_autocast.enabled", *_NARROW_MASTERS)
    found = [path for path in rivals if keys.is_on(path)]
    if "zenflow" in keys.zero:
        found.append("zenflow")
    if keys.values.get("optimizer.type") == "Muon":
        found.append("Muon")
    if found:
        yield f"reflow does not go with {', '.join(found)}"
