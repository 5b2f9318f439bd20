"""Checks a job from every side, and reports all that is wrong with it together."""

import contextlib
import os
import socket
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from launcher.backends.render import Site
from launcher.cluster.build_checks import needs_torch_adam
from launcher.cluster.checks import advise_on_wandb
from launcher.cluster.examine import THIS_MACHINE, Finding, examine
from launcher.cluster.machine import Machine
from launcher.cluster.ports import reserve_port
from launcher.data.dataset import Dataset, advise_on_lengths
from launcher.data.streams import Stream
from launcher.job.environment import stated
from launcher.job.problems import Problem, Refusal
from launcher.job.resolve import resolve
from launcher.job.secrets import advise_on_secrets
from launcher.job.settings import Settings
from launcher.job.spec import OPTIONS, Job
from launcher.launch.fit import Target, judge_fit, search_if_asked, suit_hardware
from launcher.launch.gather import Findings, Request, gather
from launcher.launch.grace import advise_on_stopping, with_enough_grace
from launcher.launch.inputs import check_inputs, choose_out, inspect_data, paths_read
from launcher.launch.placement import Placement, advise_on_placement, check_placement, lacks_hosts, place
from launcher.launch.start import Start, advise_on_start
from launcher.launch.survey import survey
from launcher.plan.estimate import Estimate, estimate

if TYPE_CHECKING:
    from launcher.plan.search import Search

# Stands in a remote job's files until its first node has found a free one.
_USUAL_PORT = 29500

Purpose = Literal["run", "dry run", "smoke", "doctor", "plan", "search"]


@dataclass
class Checked:
    job: Job
    derived: set[str]
    warnings: list[str]
    start: Start
    # None for a script, and in a dry run whose tokenizer is not downloaded.
    dataset: Dataset | None
    streams: list[Stream]
    machine: Machine
    placement: Placement
    findings: list[Finding]
    target: Target
    # None for a script that brings its own model.
    estimate: Estimate | None
    search: "Search | None"
    site: Site
    # The job's port and its secrets, which are ours until it ends.
    held: contextlib.ExitStack

    def __enter__(self) -> "Checked":
        return self

    def __exit__(self, *_: object) -> None:
        self.held.close()


def check_job(request: Request, purpose: Purpose) -> Checked:
    """Only `run` and `doctor` contact hosts. `doctor` leaves what is wrong with them in `findings`, to show it."""
    with contextlib.ExitStack() as held:
        return _check_job(request, purpose, held)


def _check_job(request: Request, purpose: Purpose, held: contextlib.ExitStack) -> Checked:
    is_real = purpose in ("run", "doctor")
    found = Findings()
    settings, start = gather(request, found, held, offline=not is_real, may_fetch_shape=purpose != "dry run")
    placement = Placement()
    with found.collecting():
        placement = place(settings)
    is_placed = not found.problems
    dataset = inspect_data(settings, start, found, offline=not is_real)
    asked = Job(**{name: settings[name] for name in OPTIONS}).changed(out=choose_out(settings, start))
    port_is_fixed = settings.origin("port") not in (None, "preset") or (placement.mode == "part" and "port" in settings)
    paths = paths_read(asked, dataset, start)
    seen = survey(asked, placement, paths, asked.port * port_is_fixed, dry_run=not is_real)
    machine = next(iter(seen.hosts.values()), seen.here).machine
    # A login node, or the machine that makes a dry run for other hosts, will run no ranks.
    runs_ranks = placement.mode != "sbatch" and (is_real or not placement.is_remote)
    target = suit_hardware(settings, placement, machine if runs_ranks else None, found, is_real=is_real)
    search = search_if_asked(settings, target, found, lists_layouts=purpose == "search", must_fit=purpose != "plan")

    job, problems, warnings, derived = resolve(settings)
    job = job.changed(device=settings.defaults["device"], out=asked.out)
    predicted = estimate(job, target.hardware) if job.knows_model and not (problems or found.problems) else None
    job = with_enough_grace(job, predicted, settings)
    streams = dataset.streams(job, "split" in derived, None) if dataset else []
    later = list(check_placement(job, placement, settings))
    later += check_inputs(job, start, dataset, streams, begins_now=is_real and placement.mode != "sbatch")
    findings: list[Finding] = []
    port_holder = None
    if purpose not in ("plan", "search"):
        findings = [*seen.findings, *examine(job, seen.hosts, seen.here, has_machine=runs_ranks)]
        findings += judge_fit(predicted, target, settings) if predicted and not job.script else ()
        warnings += advise_on_wandb(job, {**os.environ, **stated(job)})
        warnings += [*advise_on_stopping(job, predicted, placement), *advise_on_secrets(job)]
        port_holder = _reserve(job, placement, port_is_fixed, findings)
        if port_holder:
            held.enter_context(port_holder)
        shown = [finding for finding in findings if purpose != "doctor"]
        warnings += [str(finding.as_problem()) for finding in shown if finding.level == "warning"]
        here = [finding.as_problem() for finding in shown if finding.level == "failure"]
        here += lacks_hosts(job, placement) if is_placed else ()
        # What is wrong only with this machine must not stop a dry run.
        later, warnings = (later + here, warnings) if is_real else (later, [*warnings, *map(str, here)])
    problems += [problem for problem in later if settings.unreadable.isdisjoint(problem.reads)]
    if found.problems or problems:
        raise Refusal(*found.problems, *problems)

    job = job.changed(port=port_holder.getsockname()[1] if port_holder else job.port or _USUAL_PORT)
    warnings += [*start.warnings, *found.warnings, *advise_on_placement(job, placement, settings)]
    if dataset:
        warnings += [*dataset.warnings, *advise_on_start(job, start, streams), *advise_on_lengths(job, streams)]
    is_batch = placement.mode == "sbatch" or (placement.mode == "srun" and "GPTLAUNCH_BATCH" in os.environ)
    batch_python = sys.executable if is_batch else None
    site = Site(
        python=job.python or sys.executable,
        cores=machine.cores,
        environment=dict(os.environ),
        side_packages=seen.side_packages,
        batch_python=batch_python,
        port_is_fixed=port_is_fixed,
        needs_torch_adam=runs_ranks and any(needs_torch_adam(job, facts) for facts in seen.hosts.values()),
    )
    return Checked(
        job=job,
        derived=_derived_when_saved(derived, settings, placement),
        warnings=warnings,
        start=start,
        dataset=dataset,
        streams=streams,
        machine=machine,
        placement=placement,
        findings=findings,
        target=target,
        estimate=predicted,
        search=search,
        site=site,
        held=held.pop_all(),
    )


def _derived_when_saved(derived: set[str], settings: Settings, placement: Placement) -> set[str]:
    derived = derived | ({"device"} if settings.values.get("device", "auto") == "auto" else set())
    # A submitted job is resolved again inside its allocation, and must then take no more nodes than it asked for.
    return derived - {"nodes"} if placement.mode == "sbatch" else derived


def _reserve(job: Job, placement: Placement, is_fixed: bool, findings: list[Finding]) -> socket.socket | None:
    """Only a rendezvous on this machine has its port reserved here."""
    if placement.mode not in ("local", "part") or job.node_rank:
        return None
    try:
        return reserve_port(job.port)
    except Refusal as refusal:
        if is_fixed:
            findings.append(Finding((THIS_MACHINE,), "port", "failure", refusal.problems[0]))
            return None
    busy = Problem(f"The preset's port {job.port} is busy, so a free one is used.")
    findings.append(Finding((THIS_MACHINE,), "port", "warning", busy))
    return reserve_port()
