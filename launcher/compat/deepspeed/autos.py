"""Finds the keys of a rendered config that Hugging Face's Trainer may decide, since the user's own file does not."""

import json
from typing import Any

from launcher.compat.deepspeed.schema import leaves, put
from launcher.job.spec import Job

_OPTION_OF = {
    "train_batch_size": "global_batch",
    "train_micro_batch_size_per_gpu": "batch",
    "gradient_accumulation_steps": "accum",
    "gradient_clipping": "clip",
    "bf16.enabled": "precision",
    "fp16.enabled": "precision",
    **{f"optimizer.params.{name}": name for name in ("lr", "betas", "eps", "weight_decay")},
    "scheduler.params.warmup_max_lr": "lr",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "decay_steps",
}
# The Trainer works these out from the model's width, each from this stage on.
_SIZES = {"reduce_bucket_size": 0, "stage3_prefetch_bucket_size": 3, "stage3_param_persistence_threshold": 3}


def auto_keys(job: Job, config: dict[str, Any]) -> dict[str, Any]:
    """Map the dotted path of each key that the Trainer may decide to its value in `config`, or else to None."""
    rendered = dict(leaves(config))
    paths = [path for path, name in _OPTION_OF.items() if path in rendered and name not in job.stated_in_config]
    zero = job.deepspeed_keys.get("zero_optimization", {})
    paths += [
        f"zero_optimization.{key}" for key, least in _SIZES.items() if zero.get(key) == "auto" and job.zero >= least
    ]
    return {path: rendered.get(path) for path in paths}


def with_autos(job: Job, rendered: str) -> str:
    """Return the config with "auto" for what the Trainer decides, for a script that gets the job as its flags."""
    config = json.loads(rendered)
    if "optimizer" not in job.deepspeed_keys:
        # The Trainer's own optimizer exempts biases and norms from weight decay, and follows --optim.
        config.pop("optimizer", None)
    if "grad_dtype" in job.left_to_script:
        config["data_types"].pop("grad_accum_dtype")
        if "communication_data_type" not in job.deepspeed_keys:
            config.pop("communication_data_type", None)
    for path in auto_keys(job, config):
        put(config, path, "auto")
    zero = config["zero_optimization"]
    if job.zero == 3 and not any("gather_" in key and key.endswith("_on_model_save") for key in zero):
        # Otherwise save_model() writes only DeepSpeed's shards.
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    return json.dumps(config, indent=2) + "\n"
