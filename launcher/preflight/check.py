"""Resolves a job, checks its inputs and its hosts, and reports all that is wrong with it together."""

import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from launcher.data.dataset import Dataset
from launcher.hosts.build_checks import needs_torch_adam
from launcher.hosts.examine import GPU_HEALTH, HostCheck
from launcher.hosts.machine import Machine
from launcher.job.declaration import Reach
from launcher.job.options import MODEL_OPTIONS, options_reaching
from launcher.job.portable import PortableJob
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.plan.estimate import Estimate
from launcher.preflight.inputs.start import Start
from launcher.preflight.request import Purpose, Request
from launcher.preflight.resources.hardware import Target
from launcher.problems import Problem, Refusal
from launcher.render.files import Site
from launcher.schedulers.base.agents import AgentScheduler
from launcher.schedulers.base.scheduler import Scheduler
from launcher.store.run.streams import Stream
from launcher.supervisor.remote.container import IMAGES_PYTHON

if TYPE_CHECKING:
    from launcher.plan.search import Search

import contextlib

from launcher.preflight.check_hosts import HostReport, check_hosts
from launcher.preflight.check_inputs import advise_on_inputs, check_inputs
from launcher.preflight.resolve import ResolvedJob, resolve_job
from launcher.schedulers.base.remote import RemoteQueue
from launcher.schedulers.base.scheduler import Queue, ResourceRequest


@dataclass(frozen=True)
class CheckedJob:
    """Holds a job that may be launched. Use it in a `with` block, which keeps its port reserved."""

    job: Job
    settings: Settings
    # This is the request with its files read, from which the job can be checked again.
    asked: PortableJob
    # The options to derive again when the saved job is launched anew.
    derived: frozenset[str]
    warnings: tuple[str, ...]
    start: Start
    # None for a script, and in a dry run whose tokenizer is not downloaded.
    dataset: Dataset | None
    streams: Sequence[Stream]
    machine: Machine
    host_checks: Sequence[HostCheck]
    target: Target
    # None for a script whose model is not named.
    estimate: Estimate | None
    search: "Search | None"
    site: Site
    port_holder: socket.socket | None
    # The time at which the check began, from which the job's first attempt is counted.
    began_at: float

    @property
    def scheduler(self) -> Scheduler:
        return self.site.scheduler

    @property
    def misfit(self) -> Problem | None:
        """Return why a launch would be refused for its memory. A dry run only warns of that."""
        failures = [check for check in self.host_checks if check.check == "fit" and check.level == "failure"]
        return failures[0].as_problem() if failures else None

    def __enter__(self) -> "CheckedJob":
        return self

    def __exit__(self, *_: object) -> None:
        if self.port_holder:
            self.port_holder.close()


def check_job(request: Request, purpose: Purpose) -> CheckedJob:
    began_at = time.time()
    resolved = resolve_job(request, purpose)
    with contextlib.ExitStack() as on_refusal:
        if resolved.port.holder:
            on_refusal.enter_context(resolved.port.holder)
        problems = list(check_inputs(resolved, purpose))
        hosts = check_hosts(resolved, purpose)
        if purpose is Purpose.RUN and (faults := _faults_with_spares(resolved, hosts)):
            lost = [*resolved.job.lost_hosts, *dict.fromkeys(name for fault in faults for name in fault.hosts)]
            checked = check_job(request._replace(flags={**request.flags, "lost_hosts": lost}), purpose)
            told = [f"{fault.as_problem().message} A spare host takes its place." for fault in faults]
            return replace(checked, warnings=(*told, *checked.warnings))
        _refuse_if_any(resolved, [*problems, *hosts.diagnostics.problems])
        checked = _approve(resolved, hosts, purpose, began_at)
        on_refusal.pop_all()
    return checked


def _faults_with_spares(resolved: ResolvedJob, hosts: HostReport) -> list[HostCheck]:
    """Return the faults of the hosts' cards, if there are spare hosts for all of those hosts."""
    scheduler, lost = resolved.scheduler, resolved.job.lost_hosts
    faults = [check for check in hosts.checks if check.check == GPU_HEALTH and check.level == "failure"]
    spares = (
        [host for host in scheduler.spares if host.label not in lost] if isinstance(scheduler, AgentScheduler) else []
    )
    return faults if len({name for fault in faults for name in fault.hosts}) <= len(spares) else []


def _refuse_if_any(resolved: ResolvedJob, problems: Sequence[Problem]) -> None:
    # A value that could not be read is reported once, and not again by each check that reads its default.
    own = [problem for problem in problems if resolved.settings.unreadable.isdisjoint(problem.reads)]
    if everything := [*resolved.findings.problems, *resolved.rules.problems, *own]:
        raise Refusal(*everything)


def _approve(resolved: ResolvedJob, hosts: HostReport, purpose: Purpose, began_at: float) -> CheckedJob:
    # A queue is consulted only about a job without problems, so only the CPUs and the memory are decided this late.
    request = ResourceRequest(resolved.job)
    if isinstance(resolved.scheduler, Queue) and purpose.examines_hosts:
        request = resolved.scheduler.request_resources(resolved.job, resolved.estimate, may_ask=purpose.contacts_hosts)
    warnings = [*resolved.rules.warnings, *hosts.diagnostics.warnings, *request.warnings, *resolved.findings.warnings]
    warnings += advise_on_inputs(resolved, purpose)
    return CheckedJob(
        job=request.job,
        settings=resolved.settings,
        asked=resolved.asked,
        derived=_derived_when_saved(resolved),
        warnings=tuple(warnings),
        start=resolved.start,
        dataset=resolved.dataset,
        streams=resolved.streams,
        machine=resolved.survey.machine,
        host_checks=hosts.checks,
        target=resolved.target,
        estimate=resolved.estimate,
        search=resolved.search,
        site=_site(resolved),
        port_holder=resolved.port.holder,
        began_at=began_at,
    )


def _derived_when_saved(resolved: ResolvedJob) -> frozenset[str]:
    derived = resolved.derived
    if resolved.settings.values.get("device", "auto") == "auto":
        derived |= {"device"}
    if resolved.start.awaited and not (resolved.start.resumes or resolved.job.script):
        # The shape, the vocabulary and whatever follows from those are only stand-ins so far.
        stated = Settings(resolved.asked.sources)
        derived |= {name for name in (*MODEL_OPTIONS, *options_reaching(Reach.FLAGS)) if name not in stated}
    if isinstance(resolved.scheduler, Queue):
        # The job is resolved again inside its allocation, and must then take no more nodes than it asked for.
        derived -= {"nodes"}
    return derived


def _site(resolved: ResolvedJob) -> Site:
    job, scheduler, survey = resolved.job, resolved.scheduler, resolved.survey
    if isinstance(scheduler, RemoteQueue):
        scheduler = scheduler.carrying(resolved.asked, resolved.settings)
    usual_python = IMAGES_PYTHON if job.image and not scheduler.is_in_image else sys.executable
    lacks_compilers = survey.will_run_ranks and any(needs_torch_adam(job, facts) for facts in survey.hosts.values())
    return Site(
        python=job.python or usual_python,
        cores=survey.machine.cores,
        scheduler=scheduler,
        side_packages=survey.side_packages,
        port_is_fixed=resolved.port.is_fixed,
        can_build_optimizer=not lacks_compilers,
        versions=survey.first.packages or {},
    )
