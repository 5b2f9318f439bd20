"""Resolves a request into the one job that it means, with its scheduler, its data and its hardware."""

import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from launcher.data.dataset import Dataset
from launcher.hosts.examine import THIS_MACHINE, HostCheck
from launcher.hosts.ports import reserve_port
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.plan.estimate import Estimate, estimate
from launcher.preflight.inputs.code import with_saved_code
from launcher.preflight.inputs.data import inspect_data, inspect_data_from_afar
from launcher.preflight.inputs.folders import choose_out
from launcher.preflight.inputs.length import measure_length
from launcher.preflight.inputs.start import Start
from launcher.preflight.merge_settings import merge_settings
from launcher.preflight.placement import place
from launcher.preflight.request import Purpose, Request
from launcher.preflight.resources.environment import with_environment
from launcher.preflight.resources.fit import SearchResult, search_if_asked
from launcher.preflight.resources.hardware import Target, suit_hardware
from launcher.preflight.resources.image import (
    with_runtime,
)
from launcher.preflight.resources.probe_hosts import HostSurvey, paths_read, probe_hosts
from launcher.problems import Diagnostics, Problem, Refusal
from launcher.programs import program_of
from launcher.rules.resolve import resolve
from launcher.schedulers.base.scheduler import Scheduler
from launcher.store.run.streams import Stream

if TYPE_CHECKING:
    from launcher.plan.search import Search

from typing import Any

from launcher.job.portable import PortableJob
from launcher.preflight.resources.grace import enough_grace
from launcher.preflight.resources.image import Image, plan_image
from launcher.schedulers.base.remote import RemoteQueue
from launcher.schedulers.base.scheduler import Queue
from launcher.schedulers.local import ThisMachine
from launcher.store.run.folder import RunFolder

# A remote job's files name this port until its first node has found a free one.
_USUAL_PORT = 29500


class Port(NamedTuple):
    number: int
    # False if a free port may take its place.
    is_fixed: bool
    # While this socket is open, the system gives the port to nobody else.
    holder: socket.socket | None = None
    checks: tuple[HostCheck, ...] = ()


class ResolvedJob(NamedTuple):
    """Holds a job and all that was found out while resolving it. The job may still have problems."""

    job: Job
    settings: Settings
    # This is the request as it travels to a machine that lacks our files.
    asked: PortableJob
    # These options were derived, not set.
    derived: frozenset[str]
    scheduler: Scheduler
    # False if no scheduler could be chosen, and this machine only stands in.
    is_placed: bool
    image: Image
    port: Port
    start: Start
    dataset: Dataset | None
    streams: Sequence[Stream]
    # Every host must have these paths.
    paths: list[str]
    survey: HostSurvey
    target: Target
    estimate: Estimate | None
    search: "Search | None"
    # These come from the job's own rules.
    rules: Diagnostics
    # These come from the job's sources, placement, data and hardware.
    findings: Diagnostics


def resolve_job(request: Request, purpose: Purpose) -> ResolvedJob:
    """Resolve a request. Each step adds defaults to the settings, and the rules then turn those into a job."""
    merged = merge_settings(request, purpose)
    start = merged.start
    placement = place(merged.settings, merged.environment)
    scheduler = placement.scheduler
    start, settings = with_saved_code(start, placement.settings, scheduler)
    findings = Diagnostics(placement.problems, [*start.warnings, *merged.warnings, *placement.warnings])
    settings, on_environment = with_environment(
        settings, purpose, may_build=not (placement.problems or settings.problems)
    )
    findings += on_environment
    is_afar = purpose.is_far_from(settings["on"])

    inspect = inspect_data_from_afar if is_afar or isinstance(scheduler, RemoteQueue) else inspect_data
    data = measure_length(inspect(with_runtime(settings, scheduler), start, merged.hub), start)
    findings += data.diagnostics

    # The hosts decide the device and the precision, so they are asked before there is a job.
    draft = data.settings.as_job().changed(out=choose_out(data.settings, start))
    paths = paths_read(draft, data.dataset, start)
    image = plan_image(draft, scheduler, paths, looks_here=purpose.examines_hosts and not is_afar)
    port_is_fixed = scheduler.fixes_port(data.settings)
    # A mistake may have changed where the job would run, and starting an image there may take minutes.
    spares_image = draft.image and (placement.problems or data.settings.problems)
    contacts_hosts = purpose.contacts_hosts and not spares_image
    survey = probe_hosts(draft, scheduler, image, paths, contacts_hosts=contacts_hosts, port_is_fixed=port_is_fixed)
    machine = survey.machine if survey.will_run_ranks and not is_afar else None
    hardware = suit_hardware(data.settings, scheduler, machine, purpose)
    findings += hardware.diagnostics

    search = SearchResult(hardware.settings)
    if not (findings.problems or hardware.settings.problems):
        search = search_if_asked(hardware.settings, hardware.target, purpose)
    findings += Diagnostics(warnings=search.warnings)

    settings = search.settings
    resolution = resolve(settings)
    job = resolution.job.changed(device=settings.defaults["device"], out=draft.out)
    predicted = None
    if program_of(job).knows_model and not (findings.problems or resolution.problems):
        predicted = estimate(job, hardware.target.hardware)
    streams = data.dataset.streams(job, "split" in resolution.derived, None) if data.dataset else []
    port = _choose_port(job, scheduler, purpose, is_fixed=port_is_fixed)
    return ResolvedJob(
        job=job.changed(port=port.number, grace=enough_grace(job, predicted, settings), **_granted(job, scheduler)),
        settings=settings,
        asked=merged.asked,
        derived=frozenset(resolution.derived),
        scheduler=image.around(scheduler, job),
        is_placed=not placement.problems,
        image=image,
        port=port,
        start=start,
        dataset=data.dataset,
        streams=streams,
        paths=paths,
        survey=survey,
        target=hardware.target,
        estimate=predicted,
        search=search.search,
        rules=Diagnostics(resolution.problems, resolution.warnings),
        findings=findings,
    )


def _choose_port(job: Job, scheduler: Scheduler, purpose: Purpose, *, is_fixed: bool) -> Port:
    """Choose the rendezvous port, and reserve it if the rendezvous is on this machine."""
    port = Port(job.port or _USUAL_PORT, is_fixed)
    if job.node_rank or not (purpose.examines_hosts and isinstance(scheduler, ThisMachine)):
        return port
    try:
        holder = reserve_port(job.port)
    except Refusal as refusal:
        if is_fixed:
            return port._replace(checks=(HostCheck((THIS_MACHINE,), "port", "failure", refusal.problems[0]),))
        busy = Problem(f"The preset's port {job.port} is busy, so a free one is used.")
        port = port._replace(checks=(HostCheck((THIS_MACHINE,), "port", "warning", busy),))
        holder = reserve_port()
    return port._replace(number=holder.getsockname()[1], holder=holder)


def _granted(job: Job, scheduler: Scheduler) -> dict[str, Any]:
    """Return what a batch job asked for when it was submitted, since it renders its script again as it begins."""
    folder = RunFolder(job.out)
    if isinstance(scheduler, Queue) or scheduler.queue is None or not folder.holds_run():
        return {}
    submitted = folder.read_job().job
    return {"cpus": submitted.cpus, "memory": submitted.memory}
