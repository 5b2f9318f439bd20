"""Works out who builds the optimizer of a DeepSpeed config, what that compiles, and whether it can be saved."""

from collections.abc import Mapping
from typing import Any

from launcher.job.spec import Job
from launcher.programs import program_of

ADAM_SETTINGS = ("lr", "betas", "eps", "weight_decay")
# With these values of its parameters, DeepSpeed's Adam computes what ours does.
_PLAIN_ADAM: dict[str, tuple[Any, ...]] = {
    "adam_w_mode": (True,),
    "bias_correction": (True,),
    "amsgrad": (False,),
    "torch_adam": (True, False),
}
# Each optimizer needs the first extension without offload, and the second with it.
_EXTENSIONS = {
    "Adam": ("fused_adam", "cpu_adam"),
    "AdamW": ("fused_adam", "cpu_adam"),
    "Muon": ("fused_adam", "cpu_adam"),
    "Lion": ("fused_lion", "cpu_lion"),
    "Lamb": ("fused_lamb", "fused_lamb"),
    "Adagrad": (None, "cpu_adagrad"),
}


def is_plain_adam(optimizer: Mapping[str, Any]) -> bool:
    extras = {key: value for key, value in optimizer.get("params", {}).items() if key not in ADAM_SETTINGS}
    is_adam = optimizer.get("type", "AdamW").lower() in ("adam", "adamw", "adamw8bit")
    return is_adam and all(value in _PLAIN_ADAM.get(key, ()) for key, value in extras.items())


def can_save_state(optimizer: Mapping[str, Any]) -> bool:
    """Return whether a checkpoint, which holds numbers weight by weight, can hold the optimizer's state.

    Adafactor and Muon keep state for a matrix as a whole.
    """
    return optimizer.get("type") not in ("Adafactor", "Muon")


def has_bf16_optimizer(job: Job) -> bool:
    """Return whether DeepSpeed uses its bf16 wrapper in place of ZeRO's. That wrapper ignores most of ZeRO's keys."""
    return (job.zero, job.precision, job.grad_dtype, job.offload) == (1, "bf16", "fp32", "none")


def other_optimizer(job: Job) -> str | None:
    """Return the type of the optimizer that runs in place of our AdamW, if one does."""
    optimizer = job.deepspeed_keys.get("optimizer", {})
    return optimizer["type"] if job.backend == "deepspeed" and not is_plain_adam(optimizer) else None


def compiled_op(job: Job) -> str | None:
    """Return the extension that DeepSpeed builds for a GPU job's optimizer at first use."""
    if job.backend != "deepspeed" or job.device != "cuda":
        return None
    if not job.script and not other_optimizer(job):
        return None
    optimizer = job.deepspeed_keys.get("optimizer", {})
    leaves_it_to_script = job.deepspeed_config and not optimizer and job.offload == "none"
    if _takes_scripts_optimizer(job):
        # accelerate, which the Trainer also uses, swaps an offloaded Adam for DeepSpeed's.
        is_swapped = job.offload != "none" and job.deepspeed_keys.get("zero_force_ds_cpu_optimizer") is not False
        return "cpu_adam" if is_swapped else None
    if leaves_it_to_script or optimizer.get("params", {}).get("torch_adam") is True:
        return None
    plain, offloaded = _EXTENSIONS.get(optimizer.get("type", "AdamW"), (None, None))
    return plain if job.offload == "none" else offloaded


def _takes_scripts_optimizer(job: Job) -> bool:
    return bool(program_of(job).resolves_autos or job.accelerate_keys) and not job.deepspeed_keys.get("optimizer")


def may_use_torch_adam(job: Job) -> bool:
    # accelerate reads the user's own config, in which we change nothing.
    if job.accelerate_keys or _takes_scripts_optimizer(job):
        return False
    optimizer = job.deepspeed_keys.get("optimizer", {})
    is_adam = optimizer.get("type", "AdamW") in ("Adam", "AdamW")
    parameters = optimizer.get("params", {})
    insists = parameters.get("torch_adam") is False or parameters.get("bias_correction") is False
    return is_adam and not insists and not needs_cpu_adam(job)


def needs_cpu_adam(job: Job) -> bool:
    """Return whether the config uses a kind of offload that reaches into DeepSpeed's own CPU Adam."""
    keys = job.deepspeed_keys
    zero = keys.get("zero_optimization", {})
    offload = zero.get("offload_optimizer", {})
    narrow = [keys.get(name, {}).get(f"{name}_master_weights_and_grads") for name in ("fp16", "bf16")]
    is_special = offload.get("ratio", 1) not in (1, "auto") or offload.get("super_offload") is True or True in narrow
    return job.offload != "none" and (is_special or "zenflow" in zero or "reflow" in zero)
