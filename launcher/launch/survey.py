"""Asks every host of a job about itself, in parallel, before anything is written."""

import contextlib
import os
import tempfile
from dataclasses import dataclass, field

from launcher.cluster import side_packages
from launcher.cluster.examine import THIS_MACHINE, Finding
from launcher.cluster.facts import Facts, Questions, gather_facts, nearest_existing
from launcher.job.environment import forwarded, stated
from launcher.job.problems import Problem
from launcher.job.spec import Job
from launcher.launch.placement import Placement

_REMEDIES = (
    ("Host key verification", "Connect once with ssh, to check and accept its key."),
    ("Permission denied (", "Set up key-based login, so that ssh needs no password."),
    ("No such file", "It needs this interpreter at the same path, as on shared storage."),
    ("No module named", "Install gptlaunch in that host's environment."),
    ("ssh", "Check the name, and that plain ssh reaches it."),
)


@dataclass
class Survey:
    here: Facts
    # The machines that will run ranks, as far as they can be looked at now.
    hosts: dict[str, Facts]
    side_packages: str | None
    # About reaching the hosts, and their reaching each other.
    findings: list[Finding] = field(default_factory=list)


def survey(job: Job, placement: Placement, paths: list[str], port: int, *, dry_run: bool) -> Survey:
    uses_side = job.backend == "colossalai" and job.python is None and side_packages.is_installed()
    side = str(side_packages.side_folder()) if uses_side else None
    folders = [nearest_existing(path) for path in (job.out, job.checkpoint_dir) if path]
    questions = Questions(job.python, side, paths, folders, [])
    here = gather_facts(questions, {**os.environ, **stated(job)}, may_start_python=not dry_run)
    if dry_run or not placement.is_remote or not placement.hosts:
        return Survey(here, {THIS_MACHINE: here}, side)
    result = Survey(here, {}, side)
    with contextlib.ExitStack() as markers:
        for folder in filter(here.free_bytes.get, set(folders)):
            questions.markers.append(
                markers.enter_context(tempfile.NamedTemporaryFile(prefix=".gptlaunch-", dir=folder)).name
            )
        _ask_hosts(job, placement, questions, port, result)
    return result


def _ask_hosts(job: Job, placement: Placement, questions: Questions, port: int, result: Survey) -> None:
    from launcher.cluster.session import NodesFailed, Session

    env = (forwarded(job, os.environ) if placement.mode == "ssh" else {}) | stated(job)
    with contextlib.closing(Session(job, placement.hosts)) as session:
        answers, faults = session.ask("probe", questions=questions, env=env)
        result.hosts = {name: Facts.from_json(answer["facts"]) for name, answer in answers.items()}
        try:
            if faults:
                raise NodesFailed(faults)
            master, _ = session.find_master(env, port)
            result.findings.append(Finding(tuple(answers), "way to master", "ok", Problem(f"reached at {master}")))
        except NodesFailed as failed:
            for fault in dict.fromkeys(failed.faults.values()):
                names = tuple(name for name, own in failed.faults.items() if own == fault)
                remedy = next((f" {remedy}" for sign, remedy in _REMEDIES if sign in fault), "")
                result.findings.append(
                    Finding(names, failed.check, "failure", Problem(f"{fault.rstrip('.')}.{remedy}"))
                )
