"""Judges whether a job fits its hardware, and runs the search of `--auto` for a layout that does."""

from typing import TYPE_CHECKING, NamedTuple

from launcher.hosts.examine import THIS_MACHINE, HostCheck, Level
from launcher.job.settings import Settings, Source
from launcher.job.spec import Job
from launcher.plan.estimate import Estimate, fullness
from launcher.preflight.request import Purpose
from launcher.preflight.resources.hardware import Target
from launcher.problems import Problem, Refusal, as_flags
from launcher.programs import program_of
from launcher.programs.base import SEARCH
from launcher.units import GIB

if TYPE_CHECKING:
    from launcher.plan.search import Search

# The estimate is rarely off by this much, so above it a launch is refused instead of getting a warning.
_CLEARLY_TOO_FULL = 1.15


def describe_need(estimate: Estimate, *, is_machine_known: bool = True) -> str:
    job, hardware, memory = estimate.job, estimate.hardware, estimate.memory
    on_host = sum(memory.host_parts.values()) / GIB
    if job.device == "cpu":
        needed = job.gpus * memory.needed / GIB + on_host
        if not is_machine_known:
            return f"about {needed:,.1f} GiB on each node"
        return f"about {needed:,.1f} GiB of this machine's {hardware.host_memory_gib:,.0f}"
    need = f"about {memory.needed / GIB:,.1f} GiB of each {hardware.name}'s {hardware.memory_gib:,.0f}"
    if job.offload != "none" or on_host > hardware.host_memory_gib:
        need += f", and {on_host:,.0f} of the host's {hardware.host_memory_gib:,.0f}"
    return need


def describe_assumptions(job: Job) -> str:
    """Return what an estimate assumes about a script, or an empty string if it assumes nothing."""
    if program_of(job).takes_whole_job:
        return ""
    options = as_flags({name: getattr(job, name) for name in ("seq", "batch", "zero", "precision", "recompute")})
    return f"that the script trains every weight with AdamW, at {options}"


def judge_fit(estimate: Estimate, target: Target, settings: Settings) -> list[HostCheck]:
    job, hardware, memory = estimate.job, estimate.hardware, estimate.memory
    if estimate.fits or not target.is_known:
        return []
    need = f"The job needs {describe_need(estimate)}."
    if assumed := describe_assumptions(job):
        need += f" That assumes {assumed}. `gptlaunch rehearse` finds out what it really needs."
    is_host_alone = job.device != "cpu" and memory.needed <= hardware.memory_gib * GIB
    if is_host_alone:
        return _verdict("warning", Problem(f"{need} The system may end a rank with SIGKILL."))
    if job.force or fullness(job, hardware, memory) <= _CLEARLY_TOO_FULL:
        return _verdict("warning", Problem(f"{need} It may run out of memory."))
    from launcher.plan.search import nearest_that_fits

    if fix := nearest_that_fits(settings, job, hardware):
        return _verdict("failure", Problem(f"{need} --force launches it anyway.", (fix,)))
    elsewhere = "`gptlaunch smoke` runs a miniature of it here, and `gptlaunch plan --hardware` sizes a cluster."
    return _verdict("failure", Problem(f"{need} {elsewhere} --force launches it anyway."))


def _verdict(level: Level, problem: Problem) -> list[HostCheck]:
    return [HostCheck((THIS_MACHINE,), "fit", level, problem)]


class NeedsRehearsal(Refusal):
    """Tells a command that can rehearse a script to do so, and is an ordinary refusal for the others."""


class SearchResult(NamedTuple):
    # These settings have the best layout. If no layout is legal they are unchanged, and the rules then say why.
    settings: Settings
    search: "Search | None" = None
    warnings: tuple[str, ...] = ()


def search_if_asked(settings: Settings, target: Target, purpose: Purpose) -> SearchResult:
    lists_layouts = purpose is Purpose.SEARCH
    if purpose is Purpose.REHEARSAL or not (settings["auto"] or lists_layouts):
        return SearchResult(settings)
    takes_choice = program_of(settings).takes_whole_job or program_of(settings).resolves_autos
    if settings["auto"] and not takes_choice:
        raise Refusal(
            "The script would not get the layout that --auto chooses. Add --script-args, or leave --auto out."
        )
    if not program_of(settings).knows_model:
        raise NeedsRehearsal(
            "The script brings its own model, so only a rehearsal can choose its settings. "
            "Find them with `gptlaunch rehearse --search`, and give those in place of --auto."
        )
    from launcher.plan.search import Search

    search = Search(settings, target.hardware)
    layouts, nearest = search.ranked
    if nearest and purpose.examines_hosts and not settings["force"]:
        fix = search.on_fewest_gpus()
        message = f"--auto finds no layout that fits: the leanest needs {describe_need(nearest.estimate)}."
        raise Refusal(Problem(message, (fix,) if fix else ()))
    best = layouts[0] if layouts else nearest
    warnings = []
    if best:
        settings = settings.with_source(Source(SEARCH, "flags", best.choices))
    if not (target.is_known or lists_layouts):
        warnings.append(f"--auto chose for a {target.hardware.name}. Name the cluster's GPU with --hardware.")
    return SearchResult(settings, search, tuple(warnings))
