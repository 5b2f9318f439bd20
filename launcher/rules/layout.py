"""The rules for how the ranks share the model. Each offers candidate fixes, which `resolve` tries."""

from collections.abc import Iterator

from launcher.backends import all_backends, backend_of
from launcher.divisibility import divisors, multiples_around, neighbours
from launcher.job.spec import Job
from launcher.problems import Fix, Problem

_LAYOUT = ("gpus", "nodes", "mp", "pp")


def check_layout(job: Job) -> Iterator[Problem]:
    layout = job.layout
    if not layout.adds_up:
        replica = layout.ranks_per_replica
        fixes: list[Fix] = [{"gpus": gpus} for gpus in multiples_around(job.gpus, replica)]
        if job.nodes > 1:
            fixes += [{"nodes": nodes} for nodes in multiples_around(job.nodes, replica)]
        fixes += [{"mp": mp} for mp in neighbours(job.mp, layout.mp_sizes_that_add_up())]
        fixes += [{"pp": pp} for pp in neighbours(job.pp, layout.pp_sizes_that_add_up())]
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
            tuple({"shard_size": size} for size in neighbours(job.shard_size, divisors(job.dp))),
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
    if job.sequence_parallel and job.seq % job.mp and job.program.knows_model:
        yield Problem(
            f"--sequence-parallel needs --mp {job.mp} to divide --seq {job.seq}.",
            (*({"seq": seq} for seq in multiples_around(job.seq, job.mp)), {"sequence_parallel": False}),
            "sequence shards",
            ("sequence_parallel", "mp", "seq"),
        )


def check_pipeline(job: Job) -> Iterator[Problem]:
    chunks = job.layout.chunks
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
    backend = backend_of(job)
    if not job.program.uses_our_engine or backend.accum_suits_pipeline(job.pp, job.interleave, job.accum):
        return
    need = f"a multiple of {job.pp}" if job.interleave > 1 else f"at least {job.pp}"
    accum = multiples_around(job.accum, job.pp)[-1]
    fixes: list[Fix] = [{"accum": accum}, {"accum": accum, "global_batch": job.batch * accum * job.dp}]
    fixes += [{"backend": other.name} for other in all_backends() if not other.needs_full_pipeline]
    yield Problem(
        f"{backend.title}'s schedule for --pp {job.pp} needs {need} micro-batches, and --accum is {job.accum}.",
        tuple(fixes),
        "micro-batches",
        ("backend", "interleave", "batch", "accum", "global_batch", *_LAYOUT),
    )


def advise_on_layout(job: Job) -> Iterator[str]:
    if job.layers % job.layout.chunks:
        sizes = [len(span) for span in job.layout.chunk_layers(job.layers)]
        shown = ", ".join(map(str, sizes)) if len(sizes) <= 32 else f"{min(sizes)} or {max(sizes)} each"
        yield f"{job.layers} layers are split unevenly over the pipeline: {shown}."
    yield from job.model_spec.advise()
    if job.nodes > 1 and job.gpus % job.mp:
        yield f"--mp {job.mp} does not divide --gpus {job.gpus}, so tensor groups cross nodes, which is slow."
