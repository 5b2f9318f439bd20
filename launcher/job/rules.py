"""The rules that a job must keep on any machine. Each offers candidate fixes; `resolve` tries them."""

from collections.abc import Iterator

from launcher.job.batch import divisors, multiples_around
from launcher.job.problems import Fix, Problem, flag
from launcher.job.schedule import learning_rate
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.job.support import BACKENDS, accum_suits_pipeline

_LAYOUT = ("gpus", "nodes", "mp", "pp")


def _around(target: int, candidates: list[int]) -> list[int]:
    return [c for c in candidates if c < target][-1:] + [c for c in candidates if c > target][:1]


def check_shape(job: Job) -> Iterator[Problem]:
    if job.hidden % job.heads:
        counts = [heads for heads in divisors(job.hidden) if heads % job.mp == 0] or divisors(job.hidden)
        yield Problem(
            f"--hidden {job.hidden} cannot be split evenly into --heads {job.heads}.",
            (
                *({"heads": heads} for heads in _around(job.heads, counts)),
                *({"hidden": hidden} for hidden in multiples_around(job.hidden, job.heads)),
            ),
            "head width",
            ("hidden", "heads"),
        )
    if job.heads % job.mp:
        sizes = [size for size in divisors(job.heads) if job.world_size % (size * job.pp) == 0] or [1]
        yield Problem(
            f"--mp {job.mp} does not divide --heads {job.heads}, and each tensor rank takes whole heads. "
            f"Sizes that work: {', '.join(map(str, sizes))}.",
            tuple({"mp": size} for size in _around(job.mp, sizes)),
            "heads per rank",
            ("heads", "mp"),
        )
    if job.seq > job.max_positions:
        yield Problem(
            f"--seq {job.seq} is longer than the model's {job.max_positions} positions.",
            ({"seq": job.max_positions}, {"max_positions": job.seq}),
            "positions",
            ("seq", "max_positions"),
        )


def check_layout(job: Job) -> Iterator[Problem]:
    replica = job.mp * job.pp
    if job.world_size % replica:
        sizes = divisors(job.world_size)
        fixes: list[Fix] = [{"gpus": gpus} for gpus in multiples_around(job.gpus, replica)]
        fixes += [{"nodes": nodes} for nodes in multiples_around(job.nodes, replica) if job.nodes > 1]
        fixes += [{"mp": mp} for mp in _around(job.mp, [s for s in sizes if job.world_size % (s * job.pp) == 0])]
        fixes += [{"pp": pp} for pp in _around(job.pp, [s for s in sizes if job.world_size % (s * job.mp) == 0])]
        yield Problem(
            f"--mp {job.mp} x --pp {job.pp} = {replica} ranks hold one copy of the model, which does not divide "
            f"--nodes {job.nodes} x --gpus {job.gpus} = {job.world_size} ranks.",
            tuple(fixes),
            "ranks",
            _LAYOUT,
        )
    elif job.dp % job.shard_size:
        yield Problem(
            f"--shard-size {job.shard_size} does not divide the {job.dp} data-parallel ranks.",
            tuple({"shard_size": size} for size in _around(job.shard_size, divisors(job.dp))),
            "shard size",
            ("shard_size", *_LAYOUT),
        )
    if job.sequence_parallel and job.mp == 1:
        yield Problem(
            "--sequence-parallel shards activations in the tensor group, and --mp is 1.",
            ({"sequence_parallel": False}, {"mp": 2}),
            "sequence group",
            ("sequence_parallel", "mp"),
        )
    if job.sequence_parallel and job.seq % job.mp and job.knows_model:
        yield Problem(
            f"--sequence-parallel needs --mp {job.mp} to divide --seq {job.seq}.",
            (*({"seq": seq} for seq in multiples_around(job.seq, job.mp)), {"sequence_parallel": False}),
            "sequence shards",
            ("sequence_parallel", "mp", "seq"),
        )


def check_pipeline(job: Job) -> Iterator[Problem]:
    chunks = job.pp * job.interleave
    if job.interleave > 1 and job.pp == 1:
        yield Problem(
            f"--interleave {job.interleave} splits pipeline stages, and --pp is 1.",
            ({"interleave": 1}, {"pp": 2}),
            "interleave",
            ("interleave", "pp"),
        )
    elif chunks > job.layers:
        split = f"--pp {job.pp}" + (f" x --interleave {job.interleave} = {chunks}" if job.interleave > 1 else "")
        stages = [pp for pp in divisors(job.pp) if pp * job.interleave <= job.layers]
        yield Problem(
            f"{split} needs at least {chunks} layers, and --layers is {job.layers}.",
            ({"layers": chunks}, *({"pp": pp} for pp in stages[-1:]), {"interleave": 1}),
            "layers per stage",
            ("pp", "interleave", "layers"),
        )


def check_micro_batches(job: Job) -> Iterator[Problem]:
    if job.script or accum_suits_pipeline(job.backend, job.pp, job.interleave, job.accum):
        return
    need = f"a multiple of {job.pp}" if job.interleave > 1 else f"at least {job.pp}"
    accum = multiples_around(job.accum, job.pp)[-1]
    yield Problem(
        f"{BACKENDS[job.backend]}'s schedule for --pp {job.pp} needs {need} micro-batches, and --accum is {job.accum}.",
        ({"accum": accum}, {"accum": accum, "global_batch": job.batch * accum * job.dp}, {"backend": "deepspeed"}),
        "micro-batches",
        ("backend", "interleave", "batch", "accum", "global_batch", *_LAYOUT),
    )


def check_training(job: Job, settings: Settings) -> Iterator[Problem]:
    if job.grad_dtype not in ("fp32", job.precision):
        yield Problem(
            f"--grad-dtype {job.grad_dtype} is neither fp32 nor the type of the weights, --precision {job.precision}.",
            ({"grad_dtype": job.precision},),
            "gradient type",
            ("grad_dtype", "precision"),
        )
    if job.min_lr > job.lr:
        yield Problem(
            f"--min-lr {job.min_lr:g} is above --lr {job.lr:g}.",
            ({"min_lr": float(f"{job.lr / 10:.3g}")},),
            "minimum rate",
            ("min_lr", "lr"),
        )
    if "warmup_steps" in settings and "warmup_fraction" in settings:
        yield Problem("--warmup-steps and --warmup-fraction both set the warm-up. Give only one of them.")
    if "ckpt_layers" in settings and job.recompute != "full":
        yield Problem(
            f"--ckpt-layers {job.ckpt_layers} recomputes whole blocks, but --recompute is {job.recompute}.",
            ({"recompute": "full"},),
            "recompute",
            ("ckpt_layers", "recompute"),
        )
    saving = [flag(name) for name in ("save_every", "keep", "keep_every", "checkpoint_dir") if getattr(job, name)]
    if saving and not job.save:
        yield Problem(f"--no-save leaves {' and '.join(saving)} with nothing to do.", ({"save": True},), "saving")


def advise(job: Job, settings: Settings) -> Iterator[str]:
    """Warnings about a job that is legal."""
    if job.layers % (job.pp * job.interleave):
        sizes = [len(span) for span in job.chunk_layers]
        shown = ", ".join(map(str, sizes)) if len(sizes) <= 32 else f"{min(sizes)} or {max(sizes)} each"
        yield f"{job.layers} layers are split unevenly over the pipeline: {shown}."
    if job.hidden // job.heads % 8:
        yield f"The head width {job.hidden // job.heads} is not a multiple of 8, so attention is slower on GPUs."
    if job.nodes > 1 and job.gpus % job.mp:
        yield f"--mp {job.mp} does not divide --gpus {job.gpus}, so tensor groups cross nodes, which is slow."
    if job.warmup_steps > job.steps:
        yield (
            f"The warm-up of {job.warmup_steps} steps outlasts --steps {job.steps}, so --lr is never reached. "
            "--warmup-steps and --decay-steps shorten the schedule."
        )
    elif job.warmup_steps > job.decay_steps and job.schedule != "constant":
        yield f"The warm-up outlasts --decay-steps {job.decay_steps}, so the rate then drops to --min-lr at once."
    if job.warmup_steps <= job.steps < job.decay_steps and job.schedule != "constant":
        yield (
            f"The job ends at step {job.steps} and its decay at step {job.decay_steps}, so the learning rate falls "
            f"only to {learning_rate(job, job.steps):.3g}. --decay-steps {job.steps} brings it down to --min-lr."
        )
    if job.schedule == "constant" and "min_lr" in settings:
        yield "--min-lr has no effect with --schedule constant."
    if job.tf32 and settings.origin("tf32") in ("file", "flags") and not job.uses_tf32:
        yield "--tf32 has an effect only with --precision fp32 on a GPU."
    if job.eval_every and not job.eval_steps:
        yield "--eval-every has no effect with --eval-steps 0."
    if job.keep_every and not job.keep:
        yield "--keep-every has no effect without --keep: every checkpoint is kept."
    if job.max_restarts and not job.save_every:
        yield "Without --save-every, a restart loses every step since the launch."
    if (job.backend, job.zero, job.precision) == ("deepspeed", 0, "bf16") and job.pp > 1 and job.dp > 1:
        yield "DeepSpeed's bf16 pipeline shards optimizer state even at --zero 0, as stage 1 does."
    if (job.backend, job.zero) == ("fsdp", 3) and job.pp > 1:
        yield "In a pipeline, FSDP holds a stage's whole gradients until the step ends, also at --zero 3."
