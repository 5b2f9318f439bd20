"""Judges each host's facts against a job. `run` refuses on what fails here, and `doctor` shows all of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from launcher.cluster import build_checks, checks
from launcher.cluster.facts import Facts
from launcher.job.hosts import name_some
from launcher.job.problems import Problem
from launcher.job.spec import Job
from launcher.plan.hardware import GIB

THIS_MACHINE = "this machine"
Level = Literal["ok", "warning", "failure"]


class Finding(NamedTuple):
    hosts: tuple[str, ...]
    check: str
    level: Level
    detail: Problem

    def as_problem(self) -> Problem:
        where = "" if self.hosts == (THIS_MACHINE,) else f"On {name_some(list(self.hosts))}: "
        return self.detail._replace(message=where + self.detail.message)


_Row = tuple[str, Level, Problem]


def examine(job: Job, hosts: Mapping[str, Facts], here: Facts, *, has_machine: bool = True) -> list[Finding]:
    """Hosts with the same finding share one. Without `has_machine`, the host is only a login node."""
    shared = defaultdict(list)
    first_name, first = next(iter(hosts.items()), ("", here))
    for name, facts in hosts.items():
        rows = [*_software(job, facts, first, first_name), *_storage(job, facts, here)]
        for check, level, detail in [*_hardware(job, facts), *rows] if has_machine else rows:
            shared[check, level, detail.message].append((name, detail))
    return [
        Finding(tuple(n for n, _ in found), check, level, found[0][1]) for (check, level, _), found in shared.items()
    ]


def _judged(check: str, summary: str, problems: Iterable[Problem] = (), warnings: Iterable[str] = ()) -> list[_Row]:
    rows: list[_Row] = [(check, "failure", problem) for problem in problems]
    rows += [(check, "warning", Problem(warning)) for warning in warnings]
    return rows or [(check, "ok", Problem(summary))]


def _size(count: int) -> str:
    return f"{count / GIB:,.0f} GiB" if count >= GIB else f"{count // 2**20} MiB"


def _hardware(job: Job, facts: Facts) -> Iterator[_Row]:
    machine, cards = facts.machine, facts.machine.gpus.visible
    precisions = "fp16 only" if checks.card_without_bf16(machine, len(cards)) else "bf16 and fp16"
    gpus = f"{len(cards)} x {cards[0].name}, {precisions}" if cards else "none; ranks run as CPU processes"
    yield from _judged("GPUs", gpus, checks.check_devices(job, machine))
    yield from _judged("memory", f"{_size(machine.memory_bytes)}, {machine.cores} cores")
    shared = _size(machine.shared_memory_bytes) if machine.shared_memory_bytes else "no limit"
    yield from _judged("/dev/shm", shared, (), checks.advise_on_shared_memory(job, machine))
    chosen = ", ".join(f"{name}={value}" for name, value in facts.interface_choices.items())
    build_problems = list(build_checks.check_torch_build(job, facts))
    if job.setup:
        # It may load another torch, or a compatibility package for the driver.
        yield from (("torch's build", "warning", problem) for problem in build_problems)
    elif cards and facts.toolchain.torch_cuda:
        yield from _judged("torch's build", f"for CUDA {facts.toolchain.torch_cuda}", build_problems)
    yield from (("compiler", "failure", problem) for problem in build_checks.check_compilers(job, facts))
    yield from (("compiler", "warning", Problem(text)) for text in build_checks.advise_on_extensions(job, facts))
    yield from _judged("network interface", chosen or "chosen automatically", _check_interfaces(facts))


def _check_interfaces(facts: Facts) -> Iterator[Problem]:
    for variable, value in facts.interface_choices.items():
        # NCCL takes prefixes, unless the list starts with "="; "^" excludes. Gloo needs every name to exist.
        wanted = value.lstrip("^=").split(",")
        by_prefix = variable.startswith("NCCL") and "=" not in value[:2]
        found = [any(n == w or (by_prefix and n.startswith(w)) for n in facts.interfaces) for w in wanted]
        if facts.interfaces and not value.startswith("^") and not (any if variable.startswith("NCCL") else all)(found):
            yield Problem(f"{variable}={value} names no interface there. Use one of {name_some(facts.interfaces)}.")


def _software(job: Job, facts: Facts, first: Facts, first_name: str) -> Iterator[_Row]:
    faults = [Problem(facts.python_fault)] if facts.python_fault else []
    yield from _judged("interpreter", job.python or "gptlaunch's own", faults)
    if facts.packages is None:
        return
    problems = list(checks.check_packages(job, facts.packages))
    for name in ("torch", job.backend) if first.packages else ():
        ours, theirs = facts.packages.get(name), (first.packages or {}).get(name)
        if ours and theirs and ours != theirs:
            problems.append(Problem(f"{name} is {ours}, and on {first_name} it is {theirs}. Install the same on all."))
    found = ", ".join(f"{name} {facts.packages[name]}" for name in checks.FRAMEWORKS if name in facts.packages)
    yield from _judged("frameworks", found, problems)


def _storage(job: Job, facts: Facts, here: Facts) -> Iterator[_Row]:
    problems = [
        Problem(f"{path} is {'missing' if size is None else 'another file'}. Put it on storage that all nodes share.")
        for path, size in facts.sizes.items()
        if size != here.sizes[path]
    ]
    yield from _judged("data and code", f"{len(facts.sizes)} paths found" if facts.sizes else "built in", problems)
    unshared = [marker.rpartition("/")[0] or "/" for marker in facts.unseen_markers]
    problems = [
        Problem(f"{folder} is not shared with {THIS_MACHINE}. Put --out on shared storage.") for folder in unshared
    ]
    problems += [
        Problem(f"{folder} is not a folder that can be written to. Give another --out or --checkpoint-dir.")
        for folder, free in facts.free_bytes.items()
        if free is None and folder not in unshared
    ]
    yield from _judged("run folder", "writable" if facts is here else "shared and writable", problems)
    room = [free for free in facts.free_bytes.values() if free is not None]
    # The last folder is the one that gets the checkpoints: weights and two moments, in fp32.
    needed = 12 * job.parameters * (job.save and not job.script)
    warnings = (
        [f"A checkpoint takes {_size(needed)}, and the disk has {_size(room[-1])} free."]
        if room and room[-1] < needed
        else []
    )
    if room:
        yield from _judged("disk", f"{_size(room[-1])} free", (), warnings)
