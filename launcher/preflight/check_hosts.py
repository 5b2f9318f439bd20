"""Checks a resolved job against the machines that will run it, and the one that launches it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from launcher.hosts.checks import advise_on_wandb
from launcher.hosts.examine import THIS_MACHINE, HostCheck, examine
from launcher.job.environment import stated
from launcher.preflight.request import Purpose
from launcher.preflight.resolve import ResolvedJob
from launcher.preflight.resources.fit import judge_fit
from launcher.preflight.resources.grace import advise_on_stopping, advise_on_whole_run
from launcher.preflight.resources.image import (
    advise_on_image,
)
from launcher.problems import Diagnostics, Problem
from launcher.programs import program_of
from launcher.programs.megatron import MegatronScript
from launcher.schedulers.base.remote import RemoteQueue
from launcher.schedulers.base.scheduler import Queue


class HostReport(NamedTuple):
    # `doctor` shows these, one row for each.
    checks: Sequence[HostCheck] = ()
    diagnostics: Diagnostics = Diagnostics()


def check_hosts(resolved: ResolvedJob, purpose: Purpose) -> HostReport:
    if not purpose.examines_hosts:
        return HostReport()
    if purpose.is_far_from(resolved.job.on):
        fit = list(_judge_fit(resolved))
        return HostReport(fit, _weigh(fit, (), purpose))
    checks = _examine(resolved, purpose)
    obstacles: list[Problem] = []
    if resolved.is_placed:
        obstacles = [*resolved.scheduler.check_here(resolved.job), *resolved.image.obstacles_here]
    advice = Diagnostics(warnings=list(_advise(resolved)))
    return HostReport(checks, advice + _weigh(checks, obstacles, purpose))


def _examine(resolved: ResolvedJob, purpose: Purpose) -> list[HostCheck]:
    job, scheduler, survey = resolved.job, resolved.scheduler, resolved.survey
    missing = []
    if isinstance(scheduler, Queue):
        for problem in scheduler.check_installed(resolved.settings):
            missing.append(HostCheck((THIS_MACHINE,), "launcher", "failure", problem))
    # Without the queue's command, nothing else about this machine is of interest.
    if missing and purpose.contacts_hosts:
        return missing
    checks: list[HostCheck] = []
    if not isinstance(scheduler, RemoteQueue):
        checks += survey.checks
        checks += examine(job, survey.hosts, survey.here, has_machine=survey.will_run_ranks)
    checks += _judge_fit(resolved)
    checks += resolved.port.checks
    if purpose is Purpose.DRY_RUN:
        checks += missing
    return checks


def _judge_fit(resolved: ResolvedJob) -> Iterator[HostCheck]:
    # Megatron's memory is not that of our engines. Any other script has an estimate only if --model asks for one.
    if resolved.estimate and not isinstance(program_of(resolved.job), MegatronScript):
        yield from judge_fit(resolved.estimate, resolved.target, resolved.settings)


def _weigh(checks: Sequence[HostCheck], obstacles: Sequence[Problem], purpose: Purpose) -> Diagnostics:
    # `doctor` shows the checks itself.
    if purpose is Purpose.DOCTOR:
        return Diagnostics(obstacles)
    warnings = [str(check.as_problem()) for check in checks if check.level == "warning"]
    failures = [check.as_problem() for check in checks if check.level == "failure"]
    failures += obstacles
    if purpose.contacts_hosts:
        return Diagnostics(failures, warnings)
    # A problem with only this machine must not stop a dry run.
    return Diagnostics(warnings=[*warnings, *map(str, failures)])


def _advise(resolved: ResolvedJob) -> Iterator[str]:
    job, scheduler = resolved.job, resolved.scheduler
    if not isinstance(scheduler, RemoteQueue):
        yield from advise_on_wandb(job, {**scheduler.environment, **stated(job)})
    elif job.wandb and not job.secret:
        yield "Without a --secret that holds WANDB_API_KEY, --wandb will stay offline."
    yield from advise_on_stopping(job, resolved.estimate)
    yield from advise_on_image(job, scheduler)
    yield from advise_on_whole_run(job, resolved.estimate, resolved.start.step, resolved.settings)
