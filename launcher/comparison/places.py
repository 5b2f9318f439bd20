"""Shares the GPUs of one machine, or of several hosts, among variants that run side by side."""

import copy
import math
import os
from collections.abc import Mapping
from typing import NamedTuple

from launcher.hosts.machine import Machine
from launcher.job.environment import GPUS_VARIABLE, HOSTS_VARIABLE, stated
from launcher.job.spec import Job
from launcher.preflight.check import CheckedJob
from launcher.preflight.resources.image import plan_image
from launcher.preflight.resources.probe_hosts import probe_hosts
from launcher.schedulers.base.agents import AgentScheduler
from launcher.schedulers.local import Local

# The driver and a desktop take less than this.
_BUSY_BYTES = 2 * 2**30
_THIS_MACHINE = ""


class Place(NamedTuple):
    # For each host, these are the GPUs that are taken, or the turns on a host that runs CPU ranks.
    taken: Mapping[str, list[str]]
    variables: Mapping[str, str]
    description: str


class Pool:
    def __init__(self, checked: CheckedJob, most_at_once: int | None, *, shares_machines: bool) -> None:
        self._machines = _machines_of(checked)
        self._shares_machines, self._on_gpus = shares_machines, checked.job.device == "cuda"
        slots = {
            host.label: host.slots for host in (*checked.scheduler.hosts, *getattr(checked.scheduler, "spares", ()))
        }
        turns = math.ceil((most_at_once or 1) / max(1, len(self._machines))) if shares_machines else 1
        self._all: dict[str, list[str]] = {}
        for host, machine in self._machines.items():
            free = [gpu.uuid for gpu in machine.gpus.visible if gpu.used_bytes < _BUSY_BYTES]
            self._all[host] = free[: slots.get(host)] if self._on_gpus else [str(turn) for turn in range(turns)]
        self._free = copy.deepcopy(self._all)

    def has_room_for_two(self, job: Job) -> bool:
        places = [self.take(job), self.take(job)]
        for place in filter(None, places):
            self.give_back(place)
        return all(places)

    def take(self, job: Job) -> Place | None:
        """Reserve a place for the job, if one is free now."""
        if (job.device == "cuda") != self._on_gpus or "CUDA_VISIBLE_DEVICES" in stated(job):
            return None
        needed = job.gpus if self._on_gpus else 1
        is_whole = job.nodes > 1 or not self._shares_machines
        hosts = [host for host, free in self._free.items() if len(free) >= needed]
        if is_whole:
            hosts = [host for host in hosts if len(self._free[host]) == len(self._all[host])]
        if job.nodes > 1 and self._on_gpus:
            # Every node takes its first GPUs.
            hosts = [host for host in hosts if self._free[host][:needed] == self._uuids(host)[:needed]]
        if len(hosts) < job.nodes:
            return None
        hosts = sorted(hosts, key=lambda host: len(self._all[host]) - len(self._free[host]))[: job.nodes]
        taken = {host: self._free[host][: None if is_whole else needed] for host in hosts}
        for host, units in taken.items():
            self._free[host] = [unit for unit in self._free[host] if unit not in units]
        return self._place(job, taken)

    def give_back(self, place: Place) -> None:
        for host, units in place.taken.items():
            self._free[host] = [unit for unit in self._all[host] if unit in (*units, *self._free[host])]

    def _uuids(self, host: str) -> list[str]:
        return [gpu.uuid for gpu in self._machines[host].gpus.visible]

    def _place(self, job: Job, taken: dict[str, list[str]]) -> Place:
        host, units = next(iter(taken.items()))
        variables, parts = {}, []
        if self._on_gpus and job.nodes == 1:
            variables[GPUS_VARIABLE] = ",".join(units[: job.gpus])
            numbers = ",".join(str(self._uuids(host).index(unit)) for unit in units[: job.gpus])
            parts.append(f"GPU{'s' * (job.gpus > 1)} {numbers}")
        if host != _THIS_MACHINE:
            variables[HOSTS_VARIABLE] = " ".join(taken)
            parts.append(", ".join(taken))
        if len(units) < len(self._all[host]) and "OMP_NUM_THREADS" not in os.environ:
            cores = self._machines[host].cores * len(units) // len(self._all[host])
            variables["OMP_NUM_THREADS"] = str(max(1, cores // job.gpus))
        return Place(taken, variables, " of ".join(parts))


def _machines_of(checked: CheckedJob) -> dict[str, Machine]:
    """Return the machines that answer, of all those that the job could have taken."""
    scheduler = checked.scheduler
    if isinstance(scheduler, Local) or not isinstance(scheduler, AgentScheduler):
        return {_THIS_MACHINE: checked.machine}
    everywhere = copy.copy(scheduler)
    everywhere.hosts = [*scheduler.hosts, *scheduler.spares]
    image = plan_image(checked.job, everywhere, [], looks_here=False)
    survey = probe_hosts(checked.job, everywhere, image, [], contacts_hosts=True, port_is_fixed=False)
    return {host: facts.machine for host, facts in survey.hosts.items()}
