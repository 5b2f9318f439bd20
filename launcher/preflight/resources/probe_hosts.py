"""Asks every host of a job about itself, in parallel, before anything is written."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from launcher.asking_once import once
from launcher.backends import backend_of
from launcher.data.dataset import Dataset
from launcher.hosts import side_packages
from launcher.hosts.examine import THIS_MACHINE, HostCheck
from launcher.hosts.facts import Facts, Questions, gather_facts, nearest_existing
from launcher.hosts.machine import Machine
from launcher.hosts.toolchain import Toolchain
from launcher.job.cluster_values import Mount
from launcher.job.environment import stated
from launcher.job.spec import Job
from launcher.preflight.inputs.start import Start
from launcher.preflight.resources.image import Image
from launcher.problems import Problem
from launcher.programs import program_of
from launcher.schedulers.base.agents import AgentScheduler
from launcher.schedulers.base.scheduler import Queue, Scheduler
from launcher.schedulers.local import Local, ThisMachine
from launcher.supervisor.remote.container import OURS
from launcher.supervisor.remote.route import Route

_REMEDIES = (
    ("Host key verification", "Connect once with ssh, to check and accept its key."),
    ("Permission denied (", "Set up key-based login, so that ssh needs no password."),
    ("3.11 or newer is needed", "Name another interpreter of the image with --python, or use a newer image."),
    ("mount source", "Put it on storage that all nodes share."),
    ("source path does not exist", "Put it on storage that all nodes share."),
    ("docker: not found", "Install Docker there, or give another --container."),
    ("apptainer\N{RIGHT SINGLE QUOTATION MARK}: No such", "Install Apptainer there, or give another --container."),
    ("apptainer': No such", "Install Apptainer there, or give another --container."),
    ("executable file not found", "Name the image's Python with --python."),
    ("FATAL:", "Check --image, and that `apptainer exec` runs it there."),
    ("docker:", "Check --image, and that `docker run` runs it there."),
    ("No such file", "It needs this interpreter at the same path, as on shared storage."),
    ("No module named", "Install gptlaunch in that host's environment."),
    ("_exchange_identification", "Its sshd, or a jump host, kept dropping the login. See MaxStartups there."),
    ("ssh", "Check the name, and that plain ssh reaches it."),
)


class HostSurvey(NamedTuple):
    here: Facts
    # The machines that were looked at.
    hosts: Mapping[str, Facts]
    # False if the hosts will run no ranks: a login node, or the machine that makes a dry run for other hosts.
    will_run_ranks: bool
    side_packages: str | None
    # These check that we reach the hosts, and that they reach each other.
    checks: Sequence[HostCheck] = ()

    @property
    def first(self) -> Facts:
        """Return the facts of the first host, which stands for all of them."""
        return next(iter(self.hosts.values()), self.here)

    @property
    def machine(self) -> Machine:
        return self.first.machine


def paths_read(job: Job, dataset: Dataset | None, start: Start) -> list[str]:
    """Return the paths that every host must have."""
    paths = []
    if dataset:
        paths += dataset.telling_paths
    if start.resumes:
        # Name the folder, since a live run may remove this very checkpoint.
        paths.append(str(start.resumes.path.parent))
    else:
        paths += start.inputs.first_weights
    paths += program_of(job).paths_read(job)
    if start.code and start.code.holds(job.script) and not os.path.exists(str(job.script)):
        paths.remove(str(job.script))
    if start.code and start.code.folder.is_symlink():
        paths.append(str(start.code.folder.resolve().parent))
    return [path for path in paths if path.startswith("/")]


def probe_hosts(
    job: Job, scheduler: Scheduler, image: Image, paths: list[str], *, contacts_hosts: bool, port_is_fixed: bool
) -> HostSurvey:
    side = None
    is_our_python = not job.has_own_python or scheduler.is_in_image
    if backend_of(job).uses_side_folder and is_our_python and side_packages.is_installed():
        side = str(side_packages.side_folder())
    folders = [nearest_existing(path) for path in (job.out, job.checkpoint_dir) if path]
    # In an image, the agent itself runs on --python.
    questions = Questions(None if job.image else job.python, side, paths, folders, markers=[])
    environment = {**scheduler.environment, **stated(job)}
    gather = functools.partial(gather_facts, questions, environment, may_start_python=contacts_hosts)
    here = once((repr(questions), job.env), gather)
    will_run_ranks = isinstance(scheduler, ThisMachine) or (contacts_hosts and not isinstance(scheduler, Queue))
    if job.image and not scheduler.is_in_image:
        here = here._replace(packages=None, toolchain=Toolchain(), compiles_for=["cpu", "cuda"])
    only_here = HostSurvey(here, {THIS_MACHINE: here}, will_run_ranks, side)
    if not (contacts_hosts and isinstance(scheduler, AgentScheduler)):
        return only_here
    if image.container:
        if image.problems or image.obstacles_here:
            return only_here
        has_gpus = not isinstance(scheduler, Local) or bool(here.machine.gpus.visible)
        on_gpu = job.device == "cuda" or (job.device == "auto" and has_gpus)
        # Mounted at its own path, a folder such as /opt would hide the image's.
        mounted_at = {folder: f"{OURS}/folder-{number}" for number, folder in enumerate(folders)}
        questions = questions._replace(mounted_at=mounted_at)
        mounts = [*image.container.mounts, *(Mount(folder, inside) for folder, inside in mounted_at.items())]
        scheduler = scheduler.inside(image.container._replace(mounts=mounts, on_gpu=on_gpu))
    route = scheduler.route(job)
    if not route.hosts:
        return only_here
    with contextlib.ExitStack() as stack:
        markers = [
            stack.enter_context(tempfile.NamedTemporaryFile(prefix=".gptlaunch-", dir=folder)).name
            for folder in set(folders)
            if here.free_bytes[folder] and not (job.store and scheduler.reach(job).route)
        ]
        hosts, checks = _ask_hosts(job, route, questions._replace(markers=markers), job.port if port_is_fixed else 0)
    return HostSurvey(here, hosts, will_run_ranks, side, checks)


def _ask_hosts(job: Job, route: Route, questions: Questions, port: int) -> tuple[dict[str, Facts], list[HostCheck]]:
    from launcher.supervisor.remote.session import NodesFailed, Session

    env = {**route.sent, **stated(job)}
    with contextlib.closing(Session(route, job.master_addr)) as session:
        answers, faults = session.ask("probe", questions=questions, env=env)
        hosts = {name: Facts.from_json(answer["facts"]) for name, answer in answers.items()}
        if faults:
            return hosts, list(_failures("connection", faults, job))
        try:
            master, _ = session.find_master(env, port)
        except NodesFailed as failed:
            return hosts, list(_failures(failed.check, failed.faults, job))
    return hosts, [HostCheck(tuple(hosts), "way to master", "ok", Problem(f"reached at {master}"))]


def _failures(check: str, faults: Mapping[str, str], job: Job) -> Iterator[HostCheck]:
    for fault in dict.fromkeys(faults.values()):
        names = tuple(name for name, own in faults.items() if own == fault)
        remedy = next((f" {remedy}" for sign, remedy in _REMEDIES if sign in fault), "")
        if job.image and job.python and f"stat {job.python}:" in fault:
            remedy = " Name the image's Python with --python."
        if job.min_nodes and job.hostfile:
            remedy += " --min-nodes acts once a job has begun: to begin without a host, take it out of the hostfile."
        yield HostCheck(names, check, "failure", Problem(f"{fault.rstrip('.')}.{remedy}"))
