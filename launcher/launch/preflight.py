"""Checks a job from every side, and reports all that is wrong with it together."""

import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.backends.render import Site
from launcher.cluster import checks
from launcher.cluster.examine import THIS_MACHINE, Finding, examine
from launcher.cluster.machine import Machine
from launcher.cluster.ports import reserve_port
from launcher.data.dataset import GPT2_VOCAB, Dataset, advise_on_lengths, check_lengths
from launcher.data.streams import Stream
from launcher.data.tokenizer import load_tokenizer
from launcher.job.problems import Problem, Refusal
from launcher.job.resolve import resolve
from launcher.job.settings import Settings
from launcher.job.spec import OPTIONS, Job
from launcher.launch.gather import Findings, Request, gather
from launcher.launch.placement import Placement, advise_on_placement, check_placement, lacks_hosts, place
from launcher.launch.start import Start, advise_on_start, check_start
from launcher.launch.survey import survey
from launcher.store.checkpoint import list_checkpoints
from launcher.store.hub import NotDownloaded
from launcher.store.run_folder import RunFolder, new_run_path

# Stands in a remote job's files until its first node has found a free one.
_USUAL_PORT = 29500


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
    site: Site
    # Keeps the port ours until the job ends.
    port_holder: socket.socket | None

    def __enter__(self) -> "Checked":
        return self

    def __exit__(self, *_: object) -> None:
        if self.port_holder:
            self.port_holder.close()


def check_job(request: Request, *, dry_run: bool, reports_hosts: bool = False) -> Checked:
    """A dry run contacts no host, and only warns of what is wrong with this machine.

    With `reports_hosts`, what is wrong with the hosts is left in `findings` for the caller to show.
    """
    found = Findings()
    settings, start = gather(request, found, offline=dry_run)
    placement = Placement()
    with found.collecting():
        placement = place(settings)
    is_placed = not found.problems
    settings.defaults["out"] = _choose_out(settings, start)
    if settings["script"]:
        settings.defaults.update(workdir=os.getcwd(), vocab=GPT2_VOCAB)
    dataset = None if settings["script"] else _inspect_data(settings, start, found, dry_run)
    port_is_fixed = settings.origin("port") not in (None, "preset") or (placement.mode == "part" and "port" in settings)
    asked = replace(Job(**{name: settings[name] for name in OPTIONS}), out=settings.defaults["out"])
    seen = survey(asked, placement, _paths_read(asked, dataset, start), asked.port * port_is_fixed, dry_run=dry_run)
    machine = next(iter(seen.hosts.values()), seen.here).machine
    _take_defaults_from(machine, placement, settings, found)

    job, problems, warnings, derived = resolve(settings)
    job = replace(job, device=settings.defaults["device"], out=asked.out)
    derived = _derived_when_saved(derived, settings, placement)
    streams = dataset.streams(job, "split" in derived, None) if dataset else []
    later = [*check_placement(job, placement, settings), *_check_inputs(job, start, dataset, streams)]
    findings = [*seen.findings, *examine(job, seen.hosts, seen.here, has_machine=_is_surveyed(placement, dry_run))]
    port_holder = _reserve(job, placement, port_is_fixed, findings)
    here = [finding.as_problem() for finding in findings if finding.level == "failure" and not reports_hosts]
    here += lacks_hosts(job, placement) if is_placed else ()
    later += [] if dry_run else here
    problems += [problem for problem in later if settings.unreadable.isdisjoint(problem.reads)]
    if found.problems or problems:
        if port_holder:
            port_holder.close()
        raise Refusal(*found.problems, *problems)

    job = replace(job, port=port_holder.getsockname()[1] if port_holder else job.port or _USUAL_PORT)
    warnings += [*start.warnings, *found.warnings, *advise_on_placement(job, placement, settings)]
    if dataset:
        warnings += [*dataset.warnings, *advise_on_start(job, start, streams), *advise_on_lengths(job, streams)]
    warnings += [str(f.as_problem()) for f in findings if f.level == "warning" and not reports_hosts]
    is_batch = placement.mode == "sbatch" or (placement.mode == "srun" and "GPTLAUNCH_BATCH" in os.environ)
    batch_python = sys.executable if is_batch else None
    site = Site(
        job.python or sys.executable, machine.cores, os.environ, seen.side_packages, batch_python, port_is_fixed
    )
    warnings += map(str, here)
    return Checked(job, derived, warnings, start, dataset, streams, machine, placement, findings, site, port_holder)


def _is_surveyed(placement: Placement, dry_run: bool) -> bool:
    """False if the machine that we looked at is not one that will run ranks."""
    return placement.mode != "sbatch" and not (dry_run and placement.is_remote)


def _derived_when_saved(derived: set[str], settings: Settings, placement: Placement) -> set[str]:
    derived = derived | ({"device"} if settings.values.get("device", "auto") == "auto" else set())
    # A submitted job is resolved again inside its allocation, and must then take no more nodes than it asked for.
    return derived - {"nodes"} if placement.mode == "sbatch" else derived


def _paths_read(job: Job, dataset: Dataset | None, start: Start) -> list[str]:
    files = [
        file.path
        for source in (dataset.sources if dataset else ())
        for file in (source.tokens, source.held_out)
        if file
    ]
    weights = [start.inputs.get("resume"), start.inputs.get("init_checkpoint"), *start.inputs.get("init_files", ())]
    return [str(path) for path in (*files, *weights, job.script, job.workdir) if str(path).startswith("/")]


def _check_inputs(job: Job, start: Start, dataset: Dataset | None, streams: list[Stream]) -> Iterator[Problem]:
    yield from check_start(job, start)
    # Node 0 may have filled the folder already.
    if not job.node_rank:
        yield from _check_folders(job, start)
    if job.script:
        from launcher.launch.script import check_script_file

        yield from check_script_file(job)
    if dataset:
        yield from (*dataset.check(job), *check_lengths(job, streams))


def _inspect_data(settings: Settings, start: Start, found: Findings, offline: bool) -> Dataset | None:
    name = settings["tokenizer"]
    if settings.origin("tokenizer") == "preset" and not settings["data"]:
        found.warnings.append(f"Without --data, the job reads the built-in text as bytes, not with {name}'s tokenizer.")
        name = None
        del settings.values["tokenizer"]
    is_inherited = start.tokenizer is not None and name == start.tokenizer.name
    with found.collecting():
        try:
            asked = load_tokenizer(name, offline=offline) if name and not is_inherited else None
        except NotDownloaded:
            found.warnings.append(f"The tokenizer {name} is not downloaded, so this dry run cannot check the data.")
            return None
        dataset = Dataset(settings["data"], asked, start.tokenizer)
        settings.defaults.update(vocab=dataset.vocab, tokenizer=dataset.tokenizer and dataset.tokenizer.name)
        if dataset.tokenizer is None and "vocab" not in settings:
            found.warnings.append(
                f"The token files do not name their tokenizer, so the vocabulary is GPT-2's {dataset.vocab}. "
                "Give --tokenizer, which an export will carry too, or --vocab."
            )
        return dataset
    return None


def _take_defaults_from(machine: Machine, placement: Placement, settings: Settings, found: Findings) -> None:
    is_cluster = settings["nodes"] > 1 or placement.mode != "local"
    device = settings.defaults["device"] = checks.choose_device(settings["device"], is_cluster, machine)
    if device == "cpu" and settings.values.get("device") != "cpu":
        found.warnings.append("No GPU was found, so each rank runs as a CPU process.")
    card = checks.card_without_bf16(machine, settings["gpus"])
    if device == "cuda" and card and "precision" not in settings and placement.mode != "sbatch":
        settings.defaults["precision"] = "fp16"
        found.warnings.append(f"A {card} has no bf16, so --precision is fp16.")


def _choose_out(settings: Settings, start: Start) -> str:
    if start.in_place and start.history:
        return str(start.history.path)
    return str(settings["out"] or new_run_path())


def _check_folders(job: Job, start: Start) -> Iterator[Problem]:
    folder = RunFolder(job.out)
    if start.in_place:
        before = Job.from_json(folder.read_job())
        if folder.checkpoints(job) != folder.checkpoints(before):
            yield Problem(f"The run keeps its checkpoints in {folder.checkpoints(before)}. To move, give a new --out.")
        return
    if folder.path.exists() and not folder.path.is_dir():
        yield Problem(f"--out {job.out} is a file. Name a new folder.")
    elif folder.holds_run():
        yield Problem(f"{job.out} already holds a run. Continue it with --resume auto, or give another --out.")
    elif not folder.is_unused():
        yield Problem(f"--out {job.out} is not empty, and nothing is ever overwritten. Name a new folder.")
    # Continuing from a folder's newest checkpoint only adds to it.
    newest = list_checkpoints(Path(job.checkpoint_dir))[:1] if job.checkpoint_dir else []
    if newest and not (job.load and start.resumes and [start.resumes.path] == newest):
        yield Problem(f"--checkpoint-dir {job.checkpoint_dir} holds another run's checkpoints. Name a new folder.")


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
