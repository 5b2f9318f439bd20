"""Gives a dry run's hints when one more option should make a GPU job much faster."""

from collections.abc import Iterator

from launcher.job.settings import Settings
from launcher.plan.estimate import Estimate
from launcher.plan.hardware import Hardware
from launcher.preflight.check import CheckedJob
from launcher.problems import as_flags
from launcher.programs import program_of
from launcher.rules.support import is_supported

_MUCH_FASTER = 1.25
# Compiling takes a minute or so.
_WORTH_COMPILING_S = 600
# The plan counts the memory traffic of fused kernels. One kernel for each operator moves about this many times as much.
_UNFUSED_TRAFFIC = 2.5


def speed_hints(checked: CheckedJob) -> Iterator[str]:
    estimate, job = checked.estimate, checked.job
    if job.launcher == "kubernetes" and job.device == "cuda" and job.nodes > 1 and not job.resource:
        yield (
            "The Pods ask for no network device. On most clusters NCCL then falls back to TCP, which is far slower "
            "than planned. Name the cluster's device, as in --resource rdma/ib=1."
        )
    if not (estimate and estimate.fits and checked.target.is_known and job.device == "cuda"):
        return
    if program_of(job).takes_whole_job and not job.auto:
        yield from _on_searching(estimate, checked.settings, checked.target.hardware)
    if not job.script and not (job.compile or checked.settings.is_newly_set("compile")):
        yield from _on_compiling(estimate)


def _on_searching(estimate: Estimate, settings: Settings, hardware: Hardware) -> Iterator[str]:
    # A search takes time, and is not worth it for a job that does little but compute.
    unavoidable_s = sum(estimate.seconds[part] for part in ("compute", "memory_traffic"))
    if estimate.step_time_s < _MUCH_FASTER * unavoidable_s:
        return
    from launcher.plan.search import Search

    layouts = Search(settings, hardware).ranked[0]
    if not layouts:
        return
    best = layouts[0]
    gain = estimate.step_time_s / best.estimate.step_time_s
    if gain >= _MUCH_FASTER:
        changes = {name: value for name, value in best.choices.items() if value != getattr(estimate.job, name)}
        yield f"By the plan, --auto would be {gain:.1f} times as fast. It would choose {as_flags(changes)}."


def _on_compiling(estimate: Estimate) -> Iterator[str]:
    job, fused_s = estimate.job, estimate.step_time_s
    if job.steps * fused_s < _WORTH_COMPILING_S or not is_supported(job.changed(compile=True)):
        return
    # The experts are not compiled.
    if job.experts:
        return
    gain = 1 + (_UNFUSED_TRAFFIC - 1) * estimate.seconds["memory_traffic"] / fused_s
    if gain >= _MUCH_FASTER:
        yield (
            f"--compile may be about {gain:.1f} times as fast, as much of this step is small operations that it "
            "joins. That is a rough estimate: `gptlaunch compare --vary compile=false,true` measures it."
        )
