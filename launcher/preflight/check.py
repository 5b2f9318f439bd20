"""Checks a job from every side, and reports all that is wrong with it together.

Each step takes what the earlier ones returned, and changes none of it.
"""

import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from launcher.data.dataset import Dataset
from launcher.data.lengths import advise_on_lengths, advise_on_repeats, check_lengths
from launcher.hosts.build_checks import needs_torch_adam
from launcher.hosts.checks import advise_on_wandb
from launcher.hosts.examine import THIS_MACHINE, HostCheck, examine
from launcher.hosts.machine import Machine
from launcher.hosts.ports import reserve_port
from launcher.job.environment import stated
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.plan.estimate import Estimate, estimate
from launcher.preflight.inputs.continued_data import check_continued_data
from launcher.preflight.inputs.data import inspect_data, inspect_data_from_afar
from launcher.preflight.inputs.folders import check_folders, choose_out
from launcher.preflight.inputs.length import advise_on_epochs, advise_on_schedule, measure_length
from launcher.preflight.inputs.remote_paths import advise_from_afar, check_from_afar
from launcher.preflight.inputs.script_resume import advise_on_scripts_batch, check_scripts_checkpoint
from launcher.preflight.inputs.start import Start, advise_on_start, check_profile, check_start
from launcher.preflight.merge_settings import merge_settings
from launcher.preflight.request import Purpose, Request
from launcher.preflight.resources.fit import Searched, judge_fit, search_if_asked
from launcher.preflight.resources.grace import advise_on_stopping, advise_on_whole_run, with_enough_grace
from launcher.preflight.resources.hardware import Target, suit_hardware
from launcher.preflight.resources.image import (
    advise_on_image,
    check_image,
    check_image_from_here,
    check_python,
    container_for,
    with_run_folders,
    with_runtime,
)
from launcher.preflight.resources.min_nodes import advise_on_min_nodes, check_min_nodes
from launcher.preflight.resources.probe_hosts import Probed, paths_read, probe_hosts
from launcher.problems import Diagnostics, Problem, Refusal
from launcher.programs import program_of
from launcher.render.files import Site
from launcher.rules.resolve import resolve
from launcher.schedulers.base import Launcher
from launcher.schedulers.choice import advise_on_placement, check_launch_from_here, check_placement, place
from launcher.store.run.streams import Stream
from launcher.supervisor.remote.container import IMAGES_PYTHON

if TYPE_CHECKING:
    from launcher.plan.search import Search

# Stands in a remote job's files until its first node has found a free one.
_USUAL_PORT = 29500


@dataclass(frozen=True)
class Checked:
    """A job that may be launched. Use it in a `with` block, for as long as its port is needed."""

    job: Job
    settings: Settings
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

    @property
    def launcher(self) -> Launcher:
        return self.site.launcher

    @property
    def misfit(self) -> Problem | None:
        """Why a launch would be refused for its memory. A dry run only warns of that."""
        failures = [check for check in self.host_checks if check.check == "fit" and check.level == "failure"]
        return failures[0].as_problem() if failures else None

    def __enter__(self) -> "Checked":
        return self

    def __exit__(self, *_: object) -> None:
        if self.port_holder:
            self.port_holder.close()


class _Port(NamedTuple):
    holder: socket.socket | None = None
    checks: tuple[HostCheck, ...] = ()


def check_job(request: Request, purpose: Purpose) -> Checked:
    # What the sources say, and the defaults that follow from the hosts, the data and the hardware.
    merged = merge_settings(request, purpose)
    start = merged.start
    placement = place(merged.settings, merged.environment)
    launcher = placement.launcher
    inspect = inspect_data if launcher.shares_files else inspect_data_from_afar
    data = measure_length(inspect(with_runtime(placement.settings, launcher), start, merged.hub), start)
    asked = data.settings.as_job().changed(out=choose_out(data.settings, start))
    port_is_fixed = launcher.fixes_port(data.settings)
    paths = paths_read(asked, data.dataset, start)
    # A mistake may have changed where the job would run, and starting an image there may take minutes.
    spares_image = bool(asked.image and (placement.problems or data.settings.problems))
    probed = probe_hosts(
        asked, launcher, paths, Purpose.DRY_RUN if spares_image else purpose, port_is_fixed=port_is_fixed
    )
    suited = suit_hardware(data.settings, launcher, probed.machine if probed.will_run_ranks else None, purpose)
    found = (
        Diagnostics(placement.problems, [*merged.warnings, *placement.warnings]) + data.diagnostics + suited.diagnostics
    )
    searched = Searched(suited.settings)
    if not (found.problems or suited.settings.problems):
        searched = search_if_asked(suited.settings, suited.target, purpose)
    settings = searched.settings

    # The one job that they come to.
    resolution = resolve(settings)
    job = resolution.job.changed(device=settings.defaults["device"], out=asked.out)
    predicted = None
    if program_of(job).knows_model and not (found.problems or resolution.problems):
        predicted = estimate(job, suited.target.hardware)
    job = with_enough_grace(job, predicted, settings)
    if job.image and launcher.runtimes:
        container = container_for(job, paths, launcher.environment, on_gpu=job.device == "cuda")
        launcher = launcher.inside(with_run_folders(container, job))
    streams = data.dataset.streams(job, "split" in resolution.derived, None) if data.dataset else []

    # That job against its inputs, its folders and its hosts.
    problems = [*check_placement(job, launcher, settings), *check_start(job, start), *check_python(job, settings)]
    problems += [] if placement.problems else [*check_image(job, launcher), *check_min_nodes(job, launcher)]
    problems += check_profile(job, start, settings)
    problems += _check_files(job, start, launcher, paths, purpose)
    if data.dataset:
        problems += [*data.dataset.check(job), *check_lengths(job, streams)]
        problems += check_continued_data(job, start, streams, settings)
    warnings = list(resolution.warnings)
    host_checks: list[HostCheck] = []
    port = _Port()
    if purpose.examines_hosts:
        port = _reserve_port(job, launcher, port_is_fixed)
        if launcher.shares_files:
            host_checks += [*probed.checks, *examine(job, probed.hosts, probed.here, has_machine=probed.will_run_ranks)]
        host_checks += [*_check_fit(job, predicted, suited.target, settings), *port.checks]
        lacking = []
        if not placement.problems:
            lacking += [*check_launch_from_here(job, launcher), *check_image_from_here(job, launcher)]
        missing = [HostCheck((THIS_MACHINE,), "launcher", "failure", it) for it in launcher.check_program(settings)]
        if missing and purpose.contacts_hosts:
            host_checks = missing
        elif purpose is Purpose.DRY_RUN:
            host_checks += missing
        on_hosts = _weigh(host_checks, lacking, purpose)
        problems += on_hosts.problems
        warnings += _advise_on_launch(job, launcher, predicted)
        warnings += advise_on_whole_run(job, predicted, start.step, settings)
        warnings += on_hosts.warnings
    problems = [problem for problem in problems if settings.unreadable.isdisjoint(problem.reads)]
    if purpose.examines_hosts and not (found.problems or resolution.problems or problems):
        job, advice = launcher.settle(job, predicted, may_ask=purpose.contacts_hosts)
        warnings += advice
    if found.problems or resolution.problems or problems:
        if port.holder:
            port.holder.close()
        raise Refusal(*found.problems, *resolution.problems, *problems)

    warnings += [*start.warnings, *found.warnings, *searched.warnings, *advise_on_placement(job, launcher, settings)]
    warnings += [*advise_from_afar(job, launcher, paths), *advise_on_scripts_batch(job, start)]
    warnings += advise_on_min_nodes(job, launcher, settings, suited.target)
    if data.dataset:
        warnings += [*data.dataset.advise(job), *advise_on_start(job, start, streams), *advise_on_schedule(job, start)]
        warnings += data.dataset.advise_on_validation(job, "split" in resolution.derived)
        warnings += [*advise_on_lengths(job, streams), *advise_on_epochs(job, start, streams)]
        if purpose in (Purpose.RUN, Purpose.DRY_RUN):
            warnings += advise_on_repeats(job, streams, start.tokens_from(streams, job))
    return Checked(
        job=job.changed(port=_port_number(job, port)),
        settings=settings,
        derived=_derived_when_saved(resolution.derived, settings, launcher),
        warnings=tuple(warnings),
        start=start,
        dataset=data.dataset,
        streams=streams,
        machine=probed.machine,
        host_checks=host_checks,
        target=suited.target,
        estimate=predicted,
        search=searched.search,
        site=_site(job, launcher.carrying(merged.asked, settings), probed, port_is_fixed),
        port_holder=port.holder,
    )


def _check_files(job: Job, start: Start, launcher: Launcher, paths: list[str], purpose: Purpose) -> Iterator[Problem]:
    if not launcher.shares_files:
        yield from check_from_afar(job, start, launcher, paths)
        return
    yield from check_folders(job, start, begins_now=purpose.contacts_hosts and not launcher.is_submitted)
    yield from program_of(job).check_files(job)
    yield from check_scripts_checkpoint(job, start, sees_ranks_files=launcher.runs_ranks_here)


def _check_fit(job: Job, predicted: Estimate | None, target: Target, settings: Settings) -> Iterator[HostCheck]:
    # Megatron's memory is not that of our engines. Any other script has an estimate only if --model asks for one.
    if predicted and (not job.script or not program_of(job).takes_whole_job):
        yield from judge_fit(predicted, target, settings)


def _weigh(host_checks: Sequence[HostCheck], lacking: Sequence[Problem], purpose: Purpose) -> Diagnostics:
    # `doctor` shows them itself.
    if purpose is Purpose.DOCTOR:
        return Diagnostics(lacking)
    warnings = [str(check.as_problem()) for check in host_checks if check.level == "warning"]
    failures = [check.as_problem() for check in host_checks if check.level == "failure"]
    failures += lacking
    if purpose.contacts_hosts:
        return Diagnostics(failures, warnings)
    # What is wrong only with this machine must not stop a dry run.
    return Diagnostics(warnings=[*warnings, *map(str, failures)])


def _advise_on_launch(job: Job, launcher: Launcher, predicted: Estimate | None) -> Iterator[str]:
    if launcher.shares_files:
        yield from advise_on_wandb(job, {**launcher.environment, **stated(job)})
    elif job.wandb and not job.secret:
        yield "Without a --secret that holds WANDB_API_KEY, --wandb will stay offline."
    yield from advise_on_stopping(job, predicted)
    yield from advise_on_image(job, launcher)


def _reserve_port(job: Job, launcher: Launcher, is_fixed: bool) -> _Port:
    """Only a rendezvous on this machine has its port reserved here."""
    if not launcher.runs_ranks_here or job.node_rank:
        return _Port()
    try:
        return _Port(reserve_port(job.port))
    except Refusal as refusal:
        if is_fixed:
            return _Port(None, (HostCheck((THIS_MACHINE,), "port", "failure", refusal.problems[0]),))
    busy = Problem(f"The preset's port {job.port} is busy, so a free one is used.")
    return _Port(reserve_port(), (HostCheck((THIS_MACHINE,), "port", "warning", busy),))


def _port_number(job: Job, port: _Port) -> int:
    if port.holder:
        return int(port.holder.getsockname()[1])
    return job.port or _USUAL_PORT


def _derived_when_saved(derived: set[str], settings: Settings, launcher: Launcher) -> frozenset[str]:
    if settings.values.get("device", "auto") == "auto":
        derived = derived | {"device"}
    if launcher.is_submitted:
        # It is resolved again inside its allocation, and must then take no more nodes than it asked for.
        derived = derived - {"nodes"}
    return frozenset(derived)


def _site(job: Job, launcher: Launcher, probed: Probed, port_is_fixed: bool) -> Site:
    lacks_compilers = probed.will_run_ranks and any(needs_torch_adam(job, facts) for facts in probed.hosts.values())
    return Site(
        python=job.python or (IMAGES_PYTHON if job.image and not launcher.is_in_image else sys.executable),
        cores=probed.machine.cores,
        launcher=launcher,
        side_packages=probed.side_packages,
        port_is_fixed=port_is_fixed,
        can_build_optimizer=not lacks_compilers,
        versions=probed.first.packages or {},
    )
