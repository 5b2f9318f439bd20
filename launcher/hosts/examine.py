"""Judges each host's facts against a job. `run` refuses on what fails here, and `doctor` shows all of it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from launcher.backends import backend_of, framework_packages
from launcher.hosts import build_checks, checks
from launcher.hosts.causes import RAISE_LOCKED_MEMORY
from launcher.hosts.facts import Facts
from launcher.hosts.gpus import Gpu
from launcher.job.hosts import name_some
from launcher.job.spec import Job
from launcher.problems import Problem
from launcher.programs import program_of
from launcher.store.checkpoints.reader import SAVED_BYTES_PER_PARAMETER
from launcher.units import GIB

THIS_MACHINE = "this machine"
GPU_HEALTH = "GPUs' health"
# NCCL pins some megabytes for each channel and peer. Systems that are not set up for RDMA allow 8 or 64 MiB.
_LEAST_LOCKED_BYTES = 2**27
Level = Literal["ok", "warning", "failure"]


class HostCheck(NamedTuple):
    hosts: tuple[str, ...]
    check: str
    level: Level
    detail: Problem

    def as_problem(self) -> Problem:
        where = "" if self.hosts == (THIS_MACHINE,) else f"On {name_some(list(self.hosts))}: "
        return self.detail._replace(message=where + self.detail.message)


_Row = tuple[str, Level, Problem]


def examine(job: Job, hosts: Mapping[str, Facts], here: Facts, *, has_machine: bool = True) -> list[HostCheck]:
    """Check every host, and merge equal results into one row. Without `has_machine`, the host is only a login node."""
    shared: dict[tuple[str, Level, str], HostCheck] = {}
    first_name, first = next(iter(hosts.items()), ("", here))
    for name, facts in hosts.items():
        rows = [*_software(job, facts, first, first_name), *_storage(job, facts, here)]
        if has_machine:
            rows = [*_hardware(job, facts), *rows]
        for check, level, detail in rows:
            key = (check, level, detail.message)
            earlier = shared.get(key, HostCheck((), check, level, detail))
            shared[key] = earlier._replace(hosts=(*earlier.hosts, name))
    return list(shared.values())


def _judged(check: str, summary: str, problems: Iterable[Problem] = (), warnings: Iterable[str] = ()) -> list[_Row]:
    rows: list[_Row] = [(check, "failure", problem) for problem in problems]
    rows += [(check, "warning", Problem(warning)) for warning in warnings]
    return rows or [(check, "ok", Problem(summary))]


def _size(count: int) -> str:
    return f"{count / GIB:,.0f} GiB" if count >= GIB else f"{count // 2**20} MiB"


def _hardware(job: Job, facts: Facts) -> Iterator[_Row]:
    machine, cards = facts.machine, facts.machine.gpus.visible
    if job.device == "cuda" and cards:
        yield from _health(job, cards[: job.gpus])
        if not all(card.uuid for card in cards[: job.gpus]):
            return
    precisions = "fp16 only" if checks.card_without_bf16(machine, len(cards)) else "bf16 and fp16"
    gpus = f"{len(cards)} x {cards[0].name}, {precisions}" if cards else "none; ranks run as CPU processes"
    yield from _judged("GPUs", gpus, checks.check_devices(job, machine))
    yield from _judged("memory", f"{_size(machine.memory_bytes)}, {machine.cores} cores")
    shared = _size(machine.shared_memory_bytes) if machine.shared_memory_bytes else "no limit"
    yield from _judged("/dev/shm", shared, (), checks.advise_on_shared_memory(job, machine))
    chosen = ", ".join(f"{name}={value}" for name, value in facts.interface_choices.items())
    build_problems = list(build_checks.check_torch_build(job, facts))
    if job.setup:
        # A --setup command may load another torch, or a compatibility package for the driver.
        yield from (("torch's build", "warning", problem) for problem in build_problems)
    elif cards and facts.toolchain.torch_cuda:
        yield from _judged("torch's build", f"for CUDA {facts.toolchain.torch_cuda}", build_problems)
    yield from (("compiler", "failure", problem) for problem in build_checks.check_compilers(job, facts))
    yield from (("compiler", "warning", Problem(text)) for text in build_checks.advise_on_extensions(job, facts))
    yield from _judged("network interface", chosen or "chosen automatically", _check_interfaces(facts))
    if facts.fabric:
        yield from _fabric(job, facts)


def _health(job: Job, cards: Sequence[Gpu]) -> list[_Row]:
    faults = [card.describe_fault() for card in cards if card.fault]
    crowds = [card.describe_crowding() for card in cards if card.is_crowded]
    # A card may be shared on purpose. But a job that is looking for other hosts should not settle on such a one.
    grave = [*faults, *(crowds if job.before_loss else ())] if not job.force else []
    others = [text[0].upper() + text[1:] for text in (*faults, *crowds) if text not in grave]
    return _judged(GPU_HEALTH, "no memory errors, and no other user", map(Problem, grave), others)


def _fabric(job: Job, facts: Facts) -> list[_Row]:
    devices = f"{' and '.join(dict.fromkeys(facts.fabric.values()))} ({name_some(list(facts.fabric))})"
    if job.nodes == 1 or job.device != "cuda":
        return _judged("fast network", f"{devices}, which only a job on several nodes' GPUs needs")
    caveat = " If --setup sees to that, all is well." if job.setup else ""
    warnings = [f"NCCL would use TCP, and not {devices}: {obstacle}{caveat}" for obstacle in facts.fabric_obstacles]
    rows = _judged("fast network", devices, (), warnings)
    if not warnings or job.setup:
        rows += _locked_memory(facts.lockable_bytes, devices)
    return rows


def _locked_memory(limit: int | None, devices: str) -> list[_Row]:
    if limit is None:
        return _judged("locked memory", "no limit")
    problems = []
    if limit < _LEAST_LOCKED_BYTES:
        message = f"A process may lock only {limit // 2**10:,} KiB of memory, and NCCL needs more for {devices}."
        problems.append(Problem(f"{message} {RAISE_LOCKED_MEMORY} To train over TCP, give --env NCCL_IB_DISABLE=1."))
    return _judged("locked memory", _size(limit), problems)


def _check_interfaces(facts: Facts) -> Iterator[Problem]:
    for variable, value in facts.interface_choices.items():
        # NCCL takes prefixes, unless the list starts with "="; "^" excludes. Gloo needs every name to exist.
        wanted = value.lstrip("^=").split(",")
        by_prefix = variable.startswith("NCCL") and "=" not in value[:2]
        found = [_has_interface(facts, name, by_prefix) for name in wanted]
        is_satisfied = any(found) if variable.startswith("NCCL") else all(found)
        if facts.interfaces and not value.startswith("^") and not is_satisfied:
            yield Problem(f"{variable}={value} names no interface there. Use one of {name_some(facts.interfaces)}.")


def _has_interface(facts: Facts, name: str, by_prefix: bool) -> bool:
    if by_prefix:
        return any(interface.startswith(name) for interface in facts.interfaces)
    return name in facts.interfaces


def _software(job: Job, facts: Facts, first: Facts, first_name: str) -> Iterator[_Row]:
    faults = [Problem(facts.python_fault)] if facts.python_fault else []
    if job.requirements and faults and not os.path.exists(str(job.python)):
        # Only a job that is not launched goes on without its environment.
        return
    if job.requirements and faults:
        faults = [
            Problem(f"The environment of --requirements cannot be used: {facts.python_fault} See GPTLAUNCH_HOME.")
        ]
    usual_python = "the image's" if job.image else "gptlaunch's own"
    yield from _judged("interpreter", job.python or usual_python, faults)
    if facts.packages is None:
        return
    problems = list(checks.check_packages(job, facts.packages))
    compared = ["torch", backend_of(job).package or ""]
    if program_of(job).resolves_autos:
        compared.append("transformers")
    for name in compared:
        ours, theirs = facts.packages.get(name), (first.packages or {}).get(name)
        if ours and theirs and ours != theirs:
            problems.append(Problem(f"{name} is {ours}, and on {first_name} it is {theirs}. Install the same on all."))
    found = ", ".join(f"{name} {facts.packages[name]}" for name in framework_packages() if name in facts.packages)
    yield from _judged("frameworks", found, problems)


def _check_paths(job: Job, facts: Facts, here: Facts) -> Iterator[Problem]:
    for path, size in facts.sizes.items():
        is_images_own = job.image and here.sizes[path] is None
        if is_images_own and size is None and facts.packages is not None:
            outside = "in a --volume" if job.volume else "here"
            yield Problem(f"{path} is neither {outside} nor in the image. Check the path.")
        elif not is_images_own and size != here.sizes[path]:
            fault = "missing" if size is None else "another file"
            yield Problem(f"{path} is {fault}. Put it on storage that all nodes share.")


def _storage(job: Job, facts: Facts, here: Facts) -> Iterator[_Row]:
    if job.store and job.launcher == "ssh" and not job.image and facts is not here:
        yield "run folder", "ok", Problem("shared, or made there from the store")
        return
    problems = list(_check_paths(job, facts, here))
    yield from _judged("data and code", f"{len(facts.sizes)} paths found" if facts.sizes else "built in", problems)
    advice = ", or give --store URL" if job.launcher == "ssh" and not job.image else ""
    unshared = [marker.rpartition("/")[0] or "/" for marker in facts.unseen_markers]
    problems = [
        Problem(f"{folder} is not shared with {THIS_MACHINE}. Put --out on shared storage{advice}.")
        for folder in unshared
    ]
    problems += [
        Problem(f"{folder} is not a folder that can be written to. Give another --out or --checkpoint-dir.")
        for folder, free in facts.free_bytes.items()
        if free is None and folder not in unshared
    ]
    yield from _judged("run folder", "writable" if facts is here else "shared and writable", problems)
    room = [free for free in facts.free_bytes.values() if free is not None]
    # The last folder is the one that gets the checkpoints.
    needed = SAVED_BYTES_PER_PARAMETER * job.model_spec.parameters if job.saves_checkpoints else 0
    if room and room[-1] < needed:
        yield (
            "disk",
            "warning",
            Problem(f"A checkpoint takes {_size(needed)}, and the disk has {_size(room[-1])} free."),
        )
    elif room:
        yield "disk", "ok", Problem(f"{_size(room[-1])} free")
