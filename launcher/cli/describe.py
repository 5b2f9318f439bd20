"""A job in a few lines."""

from typing import TYPE_CHECKING

from launcher.cli.output import counted
from launcher.job.hosts import name_some
from launcher.job.spec import Job
from launcher.job.support import BACKENDS

if TYPE_CHECKING:
    from launcher.launch.preflight import Checked


def duration(seconds: float) -> str:
    units = (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1))
    name, length = next(((name, length) for name, length, least in units if seconds >= least * length), ("ms", 1e-3))
    return f"{seconds / length:,.{2 if seconds < 10 * length else 1}f} {name}"


def describe_job(job: Job) -> list[str]:
    ranks = counted(job.world_size, "GPU" if job.device == "cuda" else "CPU rank")
    nodes = f" on {job.nodes:,} nodes" if job.nodes > 1 else ""
    extras = [f"{name} {getattr(job, name)}" for name in ("offload", "recompute") if getattr(job, name) != "none"] + [
        job.optimizer
    ] * (job.optimizer != "adamw")
    model = (
        f"model   {job.parameters:,} parameters: {counted(job.layers, 'layer')}, hidden {job.hidden}, "
        f"{counted(job.heads, 'head')}, seq {job.seq}, vocab {job.vocab}"
    )
    return [
        *[f"script  {job.script}"] * bool(job.script),
        *[model] * job.knows_model,
        f"layout  {ranks}{nodes} = mp {job.mp} x pp {job.pp} x dp {job.dp}; "
        + ", ".join([BACKENDS[job.backend], f"ZeRO {job.zero}", job.precision, *extras]),
        f"batch   {job.global_batch} sequences = batch {job.batch} x accum {job.accum} x dp {job.dp}"
        + f", for {counted(job.steps, 'step')}" * job.knows_model,
    ]


def describe_launch(checked: "Checked") -> list[str]:
    from launcher.data.dataset import epochs

    job, passes = checked.job, epochs(checked.job, checked.streams)
    lines = describe_job(job)
    for stream in checked.streams:
        size = f": {stream.spans[0].stop:,} training tokens, {passes[stream.label]:.3g} epochs" if stream.spans else ""
        lines.append(
            f"data    {stream.label}{size}" + (f", tokenizer {job.tokenizer}" if job.tokenizer and size else "")
        )
    if estimate := checked.estimate:
        from launcher.launch.fit import describe_need

        verdict = "needs" if estimate.fits else "does not fit: needs"
        lines.append(f"plan    {verdict} {describe_need(estimate)}; roughly {duration(estimate.step_time_s)} a step")
    if hosts := checked.placement.hosts:
        lines.append(f"hosts   {name_some([host.name for host in hosts])}, through {checked.placement.mode}")
    if checked.start.label:
        lines.append(f"{'resume' if checked.start.resumes else 'weights':8}{checked.start.label}")
    return [*lines, f"out     {job.out}"]
