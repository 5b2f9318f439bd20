"""Writes a job into a scratch folder, and runs one rank of each of its stages there on the pretend GPU."""

import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from launcher.backends import backend_of
from launcher.job.spec import Job
from launcher.plan.hardware import Hardware
from launcher.preflight.check import CheckedJob
from launcher.programs import program_of
from launcher.rehearsal.result import Result, runtime_bytes
from launcher.render.files import boot_command, render
from launcher.schedulers.local import Local
from launcher.store.files import write_json, write_whole
from launcher.store.run.folder import RunFolder
from launcher.store.run.saved_job import RunInputs, SavedJob
from launcher.supervisor.confinement import confine, confined
from launcher.supervisor.failures import end_of_log
from launcher.supervisor.processes import ProcessTree
from launcher.units import GIB

_TRAINER = "launcher.worker.rehearsal.trainer"
_POLL_S = 0.03
# A rank prints its stack this long before it is ended.
_STACK_S = 0.5
_LOG_LINES = 30
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cuda",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "USE_HUB_KERNELS": "0",
    # With its threads, the order of the allocations would differ from one rehearsal to the next.
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
}


class Limits(NamedTuple):
    seconds: float
    memory_bytes: int


def rehearse(checked: CheckedJob, limits: Limits, scratch: Path, is_cancelled: Event) -> Result:
    with (
        tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as name,
        contextlib.ExitStack() as running,
    ):
        folder = RunFolder(Path(name))
        job = _shortened(checked.job).changed(out=name, setup=(), image=None, checkpoint_dir=None)
        job = job.changed(tensorboard=False, wandb=None)
        command, environment = _write(checked, job, folder)
        if job.script:
            confine(job, hides_cards=True, also_writable=[scratch])
        ranks = list(job.layout.pipeline.group_of(0))
        trees, last_moment = {}, time.time() + limits.seconds - _STACK_S
        for rank in ranks:
            brief = folder.path / f"rehearsal-{rank}.json"
            write_json(brief, _brief(job, checked.target.hardware, rank, ranks, scratch) | {"last_moment": last_moment})
            own = {**environment, **_place_of(job, rank), "GPTLAUNCH_REHEARSAL": str(brief)}
            trees[rank] = ProcessTree(confined(folder.path, command), folder.launcher_log, own)
            running.callback(trees[rank].end)
        records = _wait_for(trees, folder, limits, is_cancelled)
        fullest = max(records, key=lambda rank: _urgency(records[rank]))
        return Result(checked, records[fullest], fullest, _last_lines(folder.rank_log(fullest)))


def _shortened(job: Job) -> Job:
    """Return the job with only as many of our trainer's micro-batches as it takes to reach the peak."""
    # FSDP's pipelines keep buffers for every micro-batch of a step.
    if job.script or (job.backend == "fsdp" and job.pp > 1):
        return job
    accum = min(job.accum, max(3, 2 * job.pp))
    return job.changed(accum=accum, global_batch=job.batch * accum * job.dp)


def _write(checked: CheckedJob, job: Job, folder: RunFolder) -> tuple[list[str], dict[str, str]]:
    """Write what the ranks read, and return their command and their environment."""
    users_own, backend, program = checked.scheduler.environment, backend_of(job), program_of(job)
    python = job.python if job.python and not checked.job.image else None
    site = checked.site._replace(scheduler=Local(users_own), python=python or sys.executable)
    rendered = render(job, site)
    for name, text in rendered.files.items():
        write_whole(folder.path / name, text.encode(errors="surrogateescape"), durably=False)
    config = rendered.files[backend.config_name]
    inputs = RunInputs(
        auto_keys=backend.auto_keys(job, config) if job.left_to_script else None, demands=program.demands(job) or None
    )
    write_json(folder.job_file, SavedJob.of(job, checked.derived, inputs).document)
    target = [_TRAINER]
    if job.script:
        target = program.boot_arguments(job, str(folder.path / backend.config_name), site.versions)
    command = ["env", "-C", job.workdir or os.getcwd(), *boot_command(site.python, *target)]
    return command, {**users_own, **rendered.env, **_VARIABLES, "MASTER_PORT": str(job.port)}


def _place_of(job: Job, rank: int) -> dict[str, str]:
    node = job.layout.node_of(rank)
    numbers = {"RANK": rank, "LOCAL_RANK": rank % job.gpus, "WORLD_SIZE": job.world_size, "LOCAL_WORLD_SIZE": job.gpus}
    if job.backend == "deepspeed" and not job.accelerate_keys:
        numbers |= {"LOCAL_SIZE": job.gpus, "CROSS_RANK": node, "CROSS_SIZE": job.nodes}
        return {name: str(number) for name, number in numbers.items()}
    numbers |= {"GROUP_RANK": node, "GROUP_WORLD_SIZE": job.nodes, "TORCHELASTIC_RESTART_COUNT": 0}
    # Lightning knows by this variable that its ranks have been started for it.
    return {name: str(number) for name, number in numbers.items()} | {"TORCHELASTIC_RUN_ID": "none"}


def _brief(job: Job, hardware: Hardware, rank: int, ranks: list[int], scratch: Path) -> dict[str, Any]:
    memory = round(hardware.memory_gib * GIB)
    return {
        "rank": rank,
        "ranks": ranks,
        "card": [f"NVIDIA {hardware.name.upper()}", memory, hardware.generation, job.gpus],
        "room_bytes": memory - sum(runtime_bytes(hardware).values()),
        "scratch": str(scratch),
    }


def _wait_for(
    trees: Mapping[int, ProcessTree], folder: RunFolder, limits: Limits, is_cancelled: Event
) -> dict[int, dict[str, Any]]:
    """Return each rank's record. After one rank's error, the others might wait for it for ever."""
    deadline = time.monotonic() + limits.seconds
    records: dict[int, dict[str, Any]] = {}
    while len(records) < len(trees) and not any("error" in record for record in records.values()):
        if is_cancelled.wait(_POLL_S):
            raise KeyboardInterrupt
        for rank in trees.keys() - records.keys():
            if record := _record_of(rank, trees[rank], folder) or _excess(trees[rank], limits, deadline):
                records[rank] = record
    return records


def _read(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None


def _record_of(rank: int, tree: ProcessTree, folder: RunFolder) -> dict[str, Any] | None:
    code, ending = tree.poll(), _read(folder.control / f"exit-{rank}.json")
    if record := _read(folder.path / f"result-{rank}.json"):
        if record.get("is_childs_error"):
            return _read(folder.path / f"child-{rank}.json") or record
        return {"steps": 0} | record
    if ending and ending.get("error"):
        return {"error": ending["error"], "is_jobs_fault": bool(ending.get("explained"))}
    if ending:
        code = ending["code"]
    if code is None:
        return None
    cause = f"by {signal.Signals(-code).name}" if code < 0 else f"with code {code}"
    words = " ".join(_last_lines(folder.launcher_log)[-1:])
    return {"error": f"The process ended {cause}, before the rehearsal was over. {words}".strip()}


def _excess(tree: ProcessTree, limits: Limits, deadline: float) -> dict[str, Any] | None:
    if time.monotonic() > deadline:
        return {
            "error": f"The rehearsal was ended after {limits.seconds:,.0f} s. `rehearse --script-time` allows more."
        }
    if tree.memory_bytes() > limits.memory_bytes:
        limit = f"{limits.memory_bytes / GIB:,.1f} GiB"
        return {"error": f"The rehearsal took over {limit} of memory here. `rehearse --script-memory` allows more."}
    return None


def _urgency(record: Mapping[str, Any]) -> tuple[bool, int]:
    return "error" in record, record.get("least_reserved_bytes", 0)


def _last_lines(log: Path) -> list[str]:
    text = end_of_log(log).rstrip()
    return text.split("\n")[-_LOG_LINES:] if text else []


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="gptlaunch-", ignore_cleanup_errors=True) as name:
        yield Path(name).resolve()
