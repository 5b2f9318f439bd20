"""Checks how the ranks share the model. Each rule offers candidate fixes, which `resolve` tries."""

import math
from collections.abc import Iterator

from launcher.backends import all_backends, backend_of
from launcher.divisibility import divisors, multiples_around, neighbours
from launcher.job.spec import Job
from launcher.problems import Fix, Problem
from launcher.programs import program_of

_LAYOUT = ("gpus", "nodes", "mp", "pp", "cp")


def check_layout(job: Job) -> Iterator[Problem]:
    layout = job.layout
    if not layout.adds_up:
        replica = layout.ranks_per_batch
        fixes: list[Fix] = [{"gpus": gpus} for gpus in multiples_around(job.gpus, replica)]
        if job.nodes > 1:
            fixes += [{"nodes": nodes} for nodes in multiples_around(job.nodes, replica)]
        fixes += [{"mp": mp} for mp in neighbours(job.mp, layout.mp_sizes_that_add_up())]
        fixes += [{"pp": pp} for pp in neighbours(job.pp, layout.pp_sizes_that_add_up())]
        sharing = f"--mp {job.mp} x --pp {job.pp} = {replica} ranks hold one copy of the model"
        if job.cp > 1:
            fixes += [{"cp": cp} for cp in neighbours(job.cp, layout.cp_sizes_that_add_up())]
            sharing = f"--mp {job.mp} x --pp {job.pp} x --cp {job.cp} = {replica} ranks share each sequence"
        yield Problem(
            f"{sharing}, which does not divide --nodes {job.nodes} x --gpus {job.gpus} = {job.world_size} ranks.",
            tuple(fixes),
            "ranks",
            _LAYOUT,
        )
    elif layout.data_ranks % job.shard_size:
        yield Problem(
            f"--shard-size {job.shard_size} does not divide the {layout.data_ranks} data-parallel ranks.",
            tuple({"shard_size": size} for size in neighbours(job.shard_size, divisors(layout.data_ranks))),
            "shard size",
            ("shard_size", *_LAYOUT),
        )
    if layout.adds_up and job.dp % job.ep:
        yield _expert_group_that_does_not_divide(job)
    if job.sequence_parallel and job.mp == 1:
        yield Problem(
            "--sequence-parallel shards activations in the tensor group, and --mp is 1.",
            ({"sequence_parallel": False}, {"mp": 2}),
            "sequence group",
            ("sequence_parallel", "mp"),
        )
    if program_of(job).knows_model:
        yield from _check_sequence_parts(job)


def _expert_group_that_does_not_divide(job: Job) -> Problem:
    sizes = [size for size in divisors(job.dp) if job.experts % size == 0]
    fixes: list[Fix] = [{"ep": size} for size in neighbours(job.ep, sizes)]
    fixes += [{"gpus": gpus} for gpus in multiples_around(job.gpus, job.layout.ranks_per_batch * job.ep)]
    return Problem(
        f"--ep {job.ep} does not divide dp, which is {job.dp}, and the experts are spread over data-parallel ranks. "
        f"Sizes that work: {', '.join(map(str, sizes))}.",
        tuple(fixes),
        "expert group",
        ("ep", *_LAYOUT),
    )


def _check_sequence_parts(job: Job) -> Iterator[Problem]:
    parts = job.cp * job.layout.token_shares
    if job.seq % parts == 0:
        return
    fixes: list[Fix] = [{"seq": seq} for seq in multiples_around(job.seq, parts)]
    if job.seq % job.cp:
        message = f"--cp {job.cp} does not divide --seq {job.seq}, and each rank takes an equal part of a sequence."
        fixes += [{"cp": cp} for cp in neighbours(job.cp, divisors(math.gcd(job.seq, job.layout.data_ranks)))]
    else:
        sharing = f"--mp {job.mp}"
        if job.cp > 1:
            sharing += f" x --cp {job.cp} = {parts}"
        message = f"--sequence-parallel needs {sharing} to divide --seq {job.seq}."
        fixes.append({"sequence_parallel": False})
    yield Problem(message, tuple(fixes), "sequence shards", ("sequence_parallel", "mp", "cp", "seq"))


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
        split = f"--pp {job.pp}"
        if job.interleave > 1:
            split += f" x --interleave {job.interleave} = {chunks}"
        stages = [pp for pp in divisors(job.pp) if pp * job.interleave <= job.layers]
        yield Problem(
            f"{split} needs at least {chunks} layers, and --layers is {job.layers}.",
            ({"layers": chunks}, *({"pp": pp} for pp in stages[-1:]), {"interleave": 1}),
            "layers per stage",
            ("pp", "interleave", "layers"),
        )


def check_micro_batches(job: Job) -> Iterator[Problem]:
    backend = backend_of(job)
    if job.script or backend.accum_suits_pipeline(job.pp, job.interleave, job.accum):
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


def advise_on_tensor_groups(job: Job) -> Iterator[str]:
    if job.nodes > 1 and job.gpus % job.mp:
        yield f"--mp {job.mp} does not divide --gpus {job.gpus}, so tensor groups cross nodes, which is slow."
