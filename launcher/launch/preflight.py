"""Checks a job from every side, and reports all that is wrong with it together."""

import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.backends.render import Site
from launcher.cluster import checks, side_packages
from launcher.cluster.machine import Machine, interpreter_packages, look_at_machine, package_versions
from launcher.cluster.ports import reserve_port
from launcher.data.dataset import GPT2_VOCAB, Dataset, advise_on_lengths, check_lengths
from launcher.data.streams import Stream
from launcher.data.tokenizer import load_tokenizer
from launcher.job.problems import Problem, Refusal
from launcher.job.resolve import resolve
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.launch.gather import Findings, Request, gather
from launcher.launch.start import Start, advise_on_start, check_start
from launcher.store.checkpoint import list_checkpoints
from launcher.store.hub import NotDownloaded
from launcher.store.run_folder import RunFolder, new_run_path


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
    site: Site
    # Keeps the port ours until the job ends.
    port_holder: socket.socket | None

    def __enter__(self) -> "Checked":
        return self

    def __exit__(self, *_: object) -> None:
        if self.port_holder:
            self.port_holder.close()


def check_job(request: Request, *, dry_run: bool) -> Checked:
    """A dry run contacts no host, and only warns of what is wrong with this machine."""
    found = Findings()
    settings, start = gather(request, found, offline=dry_run)
    if settings["script"]:
        settings.defaults.update(workdir=os.getcwd(), vocab=GPT2_VOCAB)
    dataset = None if settings["script"] else _inspect_data(settings, start, found, dry_run)
    machine = look_at_machine()
    _take_defaults_from(machine, settings, found)
    job, problems, warnings, derived = resolve(settings)
    job = replace(job, device=settings.defaults["device"], out=_choose_out(settings, start))
    derived |= {"device"} if settings["device"] == "auto" or "device" not in settings else set()
    streams: list[Stream] = []
    later = [*check_start(job, start), *_check_folders(job, start)]
    if job.script:
        from launcher.launch.script import check_script_file

        later += check_script_file(job)
    if dataset:
        streams = dataset.streams(job, "split" in derived, None)
        later += [*dataset.check(job), *check_lengths(job, streams)]
        found.warnings += [*dataset.warnings, *advise_on_start(job, start, streams), *advise_on_lengths(job, streams)]
    here = Findings()
    site, port_holder = _check_here(job, machine, here, dry_run, settings.origin("port") == "preset")
    later += [] if dry_run else here.problems
    problems += [problem for problem in later if settings.unreadable.isdisjoint(problem.reads)]
    if found.problems or problems:
        if port_holder:
            port_holder.close()
        raise Refusal(*found.problems, *problems)
    job = replace(job, port=port_holder.getsockname()[1] if port_holder else job.port)
    warnings += [*start.warnings, *found.warnings, *here.warnings, *map(str, here.problems)]
    return Checked(job, derived, warnings, start, dataset, streams, machine, site, port_holder)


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


def _take_defaults_from(machine: Machine, settings: Settings, found: Findings) -> None:
    device = settings.defaults["device"] = checks.choose_device(settings["device"], settings["nodes"], machine)
    if device == "cpu" and settings.values.get("device") != "cpu":
        found.warnings.append("No GPU was found, so each rank runs as a CPU process.")
    card = checks.card_without_bf16(machine, settings["gpus"])
    if device == "cuda" and card and "precision" not in settings:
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


def _check_here(
    job: Job, machine: Machine, here: Findings, dry_run: bool, port_gives_way: bool
) -> tuple[Site, socket.socket | None]:
    here.problems += [*checks.check_devices(job, machine), *checks.check_memory(job, machine)]
    here.warnings += checks.advise_on_machine(job, machine)
    if job.nodes > 1:
        here.problems.append(Problem("gptlaunch starts one node. For more, use --dry-run --out, and its launch.sh."))
    for option, path in (("--out", job.out), ("--checkpoint-dir", job.checkpoint_dir)):
        existing = next(folder for folder in (Path(path or "/"), *Path(path or "/").parents) if os.path.exists(folder))
        if path and str(existing) != path and not (existing.is_dir() and os.access(existing, os.W_OK)):
            here.problems.append(Problem(f"{option} {path} cannot be created, as {existing} is not a writable folder."))
    uses_side = job.backend == "colossalai" and job.python is None and side_packages.is_installed()
    side = str(side_packages.side_folder()) if uses_side else None
    if job.python is None or not dry_run:
        with here.collecting():
            versions = interpreter_packages(job.python) | package_versions([side] if side else [])
            here.problems += checks.check_packages(job, versions)
    port_holder = None
    with here.collecting():
        try:
            port_holder = reserve_port(job.port)
        except Refusal:
            if not port_gives_way:
                raise
            port_holder = reserve_port()
            here.warnings.append(f"The preset's port {job.port} is busy, so a free one is used.")
    return Site(job.python or sys.executable, machine.cores, os.environ, side), port_holder
