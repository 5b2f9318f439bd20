"""The rules for launching a user's own script."""

from collections.abc import Iterator

from launcher.job.problems import Fix, Problem, as_flags, flag
from launcher.job.settings import Settings
from launcher.job.spec import Job

# Options that only the built-in trainer acts on, by the styles of --script-args that pass them on.
_IN_EVERY_STYLE = (
    *("layers", "hidden", "heads", "seq", "max_positions", "dropout", "recompute", "ckpt_layers", "steps", "schedule"),
    *("warmup_steps", "warmup_fraction", "decay_steps", "min_lr", "seed", "data", "tokenizer", "split", "log_every"),
    *("eval_every", "eval_steps", "save", "save_every", "checkpoint_dir", "load", "mp"),
)
_IN_NEWER_STYLES = ("pp", "interleave", "sequence_parallel", "vocab")
_IN_NO_STYLE = ("attention", "keep", "keep_every", "init_from", "log_format", "compile", "tf32", "tensorboard", "wandb")


def check_script(job: Job) -> Iterator[Problem]:
    if not job.script:
        if job.args or job.script_args:
            given = "--script-args" if job.script_args else f"The arguments after -- ({' '.join(job.args)[:60]})"
            yield Problem(f"{given} are for your own trainer, and there is no --script. Name it, or leave them out.")
        if job.workdir:
            yield Problem("--workdir is the folder in which a script runs, and there is no --script. Leave it out.")
        return
    if job.optimizer == "adamw8bit" and job.backend == "deepspeed":
        message = "A DeepSpeed config cannot name 8-bit AdamW, so a --script has to create it itself."
        yield Problem(message, ({"optimizer": "adamw"},), "script optimizer")
    is_old, has_deepspeed = job.script_args == "megatron-2020", job.script_args != "megatron-lm"
    beyond: list[tuple[bool, Fix]] = [
        (has_deepspeed and job.backend != "deepspeed", {"backend": "deepspeed"}),
        (is_old and job.pp > 1, {"pp": 1}),
        (is_old and job.sequence_parallel, {"sequence_parallel": False}),
        (is_old and job.precision == "bf16", {"precision": "fp16"}),
        (is_old and job.recompute == "selective", {"recompute": "full"}),
        (not has_deepspeed and job.zero > 1, {"zero": 1}),
        (not has_deepspeed and job.offload == "all", {"offload": "optimizer"}),
    ]
    for is_beyond, fix in beyond if job.script_args else ():
        if is_beyond:
            asked = as_flags({name: getattr(job, name) for name in fix})
            yield Problem(
                f"--script-args {job.script_args} cannot express {asked}.", (fix,), f"script {asked}", tuple(fix)
            )
    if job.script_args and job.layers % (job.pp * job.interleave):
        chunks = job.pp * job.interleave
        message = f"Megatron needs --layers {job.layers} to split evenly into the pipeline's {chunks} chunks."
        yield Problem(message, ({"layers": -(-job.layers // chunks) * chunks},), "even stages", ("layers", "pp"))
    if job.script_args and isinstance(job.save_every, str):
        yield Problem("Megatron saves by steps, not by time.", ({"save_every": 1000},), "script saving")


def advise_on_script(job: Job, settings: Settings) -> Iterator[str]:
    unpassed = {None: (*_IN_EVERY_STYLE, *_IN_NEWER_STYLES), "megatron-2020": ("vocab", "betas", "eps")}
    names = (*unpassed.get(job.script_args, ()), *_IN_NO_STYLE)
    if job.deepspeed_keys and job.backend == "deepspeed":
        from launcher.job.deepspeed_rules import ranks_sharing_a_batch

        if ranks_sharing_a_batch(job.deepspeed_keys) > 1:
            names = tuple(name for name in names if name != "mp")
    if given := [flag(name) for name in names if settings.origin(name) in ("file", "flags")]:
        yield f"{', '.join(given)} take effect only if the script reads them from the file in $GPTLAUNCH_JOB."
