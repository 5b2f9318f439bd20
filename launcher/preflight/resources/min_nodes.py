"""Checks `--min-nodes`, and finds the layout with which a job keeps its global batch on fewer nodes."""

import math
from collections.abc import Iterator

from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.plan.estimate import estimate
from launcher.preflight.resources.hardware import Target
from launcher.problems import Fix, Problem
from launcher.programs import program_of
from launcher.rules.resolve import resolve
from launcher.schedulers.base.agents import AgentScheduler
from launcher.schedulers.base.scheduler import Scheduler
from launcher.store.run.folder import RunFolder
from launcher.store.scripts.continuation import obstacle_to_loading

# These options may change on fewer nodes. The backend stays, since the hosts may have no other.
_LAYOUT = (
    *("mp", "pp", "cp", "ep", "interleave", "sequence_parallel", "shard_size"),
    *("zero", "batch", "recompute", "ckpt_layers"),
)


def check_min_nodes(job: Job, scheduler: Scheduler) -> Iterator[Problem]:
    if not job.min_nodes:
        return
    if not scheduler.can_lose_hosts:
        yield Problem("--min-nodes needs the hosts of a --hostfile or of a Slurm job. Leave it out.")
    elif not job.save:
        yield Problem("--min-nodes goes on from a checkpoint, and --no-save makes none.", ({"save": True},))
    elif job.min_nodes > job.nodes:
        message = f"--min-nodes {job.min_nodes} is more than the job's --nodes {job.nodes}."
        yield Problem(message, ({"min_nodes": job.nodes},), reads=("nodes",))
    elif job.min_nodes < job.nodes and job.script and not (job.runs_users_script and job.integrations):
        message = "This script's checkpoints may not load on fewer ranks, so it can only go on with a spare host."
        yield Problem(message, ({"min_nodes": job.nodes},), reads=("nodes",))


def advise_on_min_nodes(job: Job, scheduler: Scheduler, settings: Settings, target: Target) -> Iterator[str]:
    if not job.min_nodes or job.before_loss:
        return
    has_spares = isinstance(scheduler, AgentScheduler) and scheduler.spares
    if job.min_nodes == job.nodes and not has_spares:
        yield f"With --min-nodes {job.nodes} and no spare host, the job can only wait for a lost node to come back."
    elif job.min_nodes < job.nodes and job.script:
        if not job.script_args:
            yield "--min-nodes can shrink a script only if it has saved through the Trainer or Lightning."
    elif job.min_nodes < job.nodes and not largest_layout(job, settings, target, job.nodes - 1):
        yield (
            f"No layout on fewer than {job.nodes} nodes fits and divides the global batch of {job.global_batch}, so "
            "--min-nodes cannot shrink this job. Choose a --global-batch with more divisors."
        )


def largest_layout(job: Job, settings: Settings, target: Target, most_nodes: int) -> Fix | None:
    """Return the largest workable `nodes` up to `most_nodes`, with the options that have to change with it."""
    if most_nodes >= job.nodes:
        return {"nodes": job.nodes}
    for nodes in range(most_nodes, (job.min_nodes or job.nodes) - 1, -1):
        if layout := _scripts_layout_on(nodes, job) if job.script else _layout_on(nodes, job, settings, target):
            return layout
    return None


def _scripts_layout_on(nodes: int, job: Job) -> Fix | None:
    """Return what a script needs to keep its global batch. Its trainer's callback sees to that if we pass none."""
    folder, smaller = RunFolder(job.out), job.changed(nodes=nodes)
    seal = next(folder.script_checkpoints().resumable(), None)
    if seal and ("engine" not in seal.facts or obstacle_to_loading(seal, {"ranks": smaller.world_size})):
        return None
    total = seal.facts["global_batch"] if seal else folder.settings_in_effect().get("global_batch")
    given = program_of(job).options_given(job)
    if seal and total and given.keys().isdisjoint(("batch", "accum", "global_batch")):
        return {"nodes": nodes}
    if "global_batch" in given:
        total = job.global_batch
    if not (total and (job.script_args or given) and smaller.layout.adds_up) or total % smaller.dp:
        return None
    each, most = total // smaller.dp, folder.settings_in_effect().get("batch") or given.get("batch") or 1
    batch = max(size for size in range(1, most + 1) if each % size == 0)
    return {"nodes": nodes, "batch": batch, "global_batch": total}


def _layout_on(nodes: int, job: Job, settings: Settings, target: Target) -> Fix | None:
    from launcher.plan.search import Search

    for name in (*_LAYOUT, "accum", "min_nodes"):
        if name in settings:
            settings = settings.without(name)
    pinned = {"nodes": nodes, "gpus": job.gpus, "global_batch": job.global_batch, "backend": job.backend}
    settings = settings.with_fix(pinned).with_defaults(device=job.device)

    def worked_out(choices: Fix) -> Fix | None:
        changed, problems, *_ = resolve(settings.with_fix(choices))
        changed = changed.changed(device=job.device)
        if problems or (target.is_known and not job.force and not estimate(changed, target.hardware).fits):
            return None
        return {"nodes": nodes} | {name: getattr(changed, name) for name in _stated(changed)}

    kept = _same_layout(job, nodes)
    if kept and (layout := worked_out(kept)):
        return layout
    layouts, _ = Search(settings, target.hardware).ranked
    return worked_out(layouts[0].choices) if layouts else None


def _same_layout(job: Job, nodes: int) -> Fix | None:
    """Return the job's layout on fewer nodes. Only dp shrinks, and the micro-batch and expert group if they must."""
    smaller = job.changed(nodes=nodes)
    if not smaller.layout.adds_up or job.global_batch % smaller.dp:
        return None
    each = job.global_batch // smaller.dp
    batch = max(size for size in range(1, job.batch + 1) if each % size == 0)
    shard_size = smaller.layout.data_ranks if job.shard_size == job.layout.data_ranks else job.shard_size
    changed = smaller.changed(batch=batch, shard_size=shard_size, ep=math.gcd(job.ep, smaller.dp))
    return {name: getattr(changed, name) for name in _stated(job)}


def _stated(job: Job) -> list[str]:
    """Return the layout options to set. `ckpt_layers` is usually left out: setting it asks for full recomputation."""
    return [name for name in _LAYOUT if name != "ckpt_layers" or job.recompute == "full"]
