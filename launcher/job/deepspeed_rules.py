"""What becomes of the keys kept from a user's DeepSpeed config: applied, refused, or listed as having no effect."""

from collections.abc import Iterator, Mapping
from typing import Any

from launcher.job.deepspeed_config import ADAM_SETTINGS, SCHEDULES
from launcher.job.deepspeed_schema import TOP_LEVEL, leaves
from launcher.job.problems import Problem, flag
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.job.support import BACKENDS

# These take the fp32 master weights, or the step, out of the built-in trainer's reach. Each with its harmless values.
_NEED_OWN_SCRIPT: dict[str, tuple[Any, ...]] = {
    "zero_optimization.offload_optimizer.device": ("cpu",),
    "zero_optimization.offload_param.device": ("cpu",),
    "zero_optimization.offload_optimizer.ratio": (1,),
    "zero_optimization.offload_optimizer.super_offload": (False,),
    "zero_optimization.compute_grad_norm": (True,),
    "zero_optimization.zenflow.": (),
    "zero_optimization.reflow.": (),
    "fp16.fp16_master_weights_and_grads": (False,),
    "bf16.bf16_master_weights_and_grads": (False,),
    "bf16.bf16_optimizer_states": (False,),
    "tensor_parallel.autotp_size": (0, 1),
    "managed_gradient_accumulation": (True,),
}
# Adam's parameters that leave its arithmetic as ours, with the values at which they do.
_PLAIN_ADAM: dict[str, tuple[Any, ...]] = {
    "adam_w_mode": (True,),
    "bias_correction": (True,),
    "amsgrad": (False,),
    "torch_adam": (True, False),
}
_TRANSLATED = (
    *("optimizer.", "scheduler.", "fp16.initial_scale_power", "fp16.loss_scale_window"),
    *("zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device"),
)


def is_plain_adam(optimizer: Mapping[str, Any]) -> bool:
    extras = {key: value for key, value in optimizer.get("params", {}).items() if key not in ADAM_SETTINGS}
    is_adam = optimizer.get("type", "AdamW").lower() in ("adam", "adamw", "adamw8bit")
    return is_adam and all(value in _PLAIN_ADAM.get(key, ()) for key, value in extras.items())


def keeps_scheduler(job: Job) -> bool:
    """False once --schedule has overridden the config's."""
    scheduler = job.deepspeed_keys.get("scheduler")
    return scheduler is not None and SCHEDULES.get(scheduler["type"], job.schedule) == job.schedule


def check_deepspeed_keys(job: Job) -> Iterator[Problem]:
    if job.backend != "deepspeed":
        return
    optimizer = job.deepspeed_keys.get("optimizer", {})
    if not is_plain_adam(optimizer) and job.optimizer == "adamw8bit":
        message = f"--optimizer adamw8bit conflicts with the {optimizer['type']} in {job.deepspeed_config}."
        yield Problem(message, ({"optimizer": "adamw"},), "own optimizer")
    if optimizer.get("type") == "Lamb" and job.device == "cpu":
        yield Problem(f"The Lamb optimizer in {job.deepspeed_config} runs only on GPUs. Name Adam there for a CPU run.")
    if job.script:
        return
    for path, value in leaves(job.deepspeed_keys):
        if any(path.startswith(key) and value not in (*fine, "auto") for key, fine in _NEED_OWN_SCRIPT.items()):
            yield Problem(
                f"The built-in trainer cannot run with {path} = {value} from {job.deepspeed_config}. "
                "Take it out, or bring your own trainer with --script."
            )


def advise_on_deepspeed_keys(job: Job, settings: Settings) -> Iterator[str]:
    keys, source = job.deepspeed_keys, job.deepspeed_config
    optimizer, scheduler = keys.get("optimizer", {}), keys.get("scheduler", {}).get("type")
    if job.precision == "fp32" and settings.origin("precision") == "preset" and source:
        yield f"{source} enables neither bf16 nor fp16, so the job runs in fp32, as it would under DeepSpeed."
    if job.backend != "deepspeed":
        yield from _advise_on_translation(job, optimizer, scheduler)
        return
    if scheduler and scheduler not in SCHEDULES and not job.script:
        yield f"The {scheduler} scheduler in {source} sets the learning rate, in place of --lr and --schedule."
    if job.pp > 1 and keys.get("zero_optimization", {}).get("overlap_comm") is True:
        yield f"overlap_comm from {source} is off: a pipeline must sum its tied gradients before ZeRO reduces them."
    takes = optimizer.get("params", ()) if optimizer else () if job.script and job.offload == "none" else ADAM_SETTINGS
    if unused := [
        flag(name) for name in ADAM_SETTINGS if name not in takes and settings.origin(name) in ("file", "flags")
    ]:
        yield f"{', '.join(unused)} will not reach the optimizer, as {source} has no such parameter for it."
    if job.script:
        return
    if "activation_checkpointing" in keys:
        yield f"activation_checkpointing in {source} has no effect on the built-in trainer, which follows --recompute."
    if not is_plain_adam(optimizer) and job.save:
        yield f"Checkpoints hold no state for the {optimizer['type']} that {source} sets up, so resuming resets it."


def _advise_on_translation(job: Job, optimizer: Mapping[str, Any], scheduler: str | None) -> Iterator[str]:
    lost = [
        path
        for path, value in leaves(job.deepspeed_keys)
        if path.partition(".")[0] in TOP_LEVEL
        and (not path.startswith(_TRANSLATED) or value == "nvme")
        and (job.precision == "fp16" or not path.startswith("fp16."))
        # A loss scale of 0 means a dynamic one, which is what every backend has.
        and (path, value) != ("fp16.loss_scale", 0)
    ]
    if not is_plain_adam(optimizer):
        lost.append(f"its {optimizer['type']} optimizer (plain AdamW replaces it)")
    if scheduler in SCHEDULES:
        lost.append(f"the curve of {scheduler}'s warm-up (a linear one from 0 replaces it)")
    elif scheduler:
        lost.append(f"the {scheduler} scheduler (--schedule {job.schedule} replaces it)")
    if lost:
        name = BACKENDS[job.backend]
        yield f"{job.deepspeed_config} is translated for {name}. These have no counterpart there: {', '.join(lost)}."
