"""Renders a job's files, command and environment. A pure function of the job and its `Site`."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

import launcher.templates
from launcher.backends.base import Backend, FromShell, in_run_folder
from launcher.backends.sbatch import sbatch_values, sbatch_word
from launcher.job.environment import forwarded, stated
from launcher.job.secrets import is_secret
from launcher.job.spec import Job

_LAUNCHER_MODULES = {"torchrun": "torch.distributed.run", "deepspeed": "deepspeed.launcher.runner"}


class Site(NamedTuple):
    """The facts about where a job runs that end up in its files."""

    python: str
    cores: int
    environment: Mapping[str, str]
    side_packages: str | None = None
    # The interpreter of gptlaunch itself, if a batch script is wanted.
    batch_python: str | None = None
    port_is_fixed: bool = False
    # True if a host cannot build DeepSpeed's own Adam.
    needs_torch_adam: bool = False


class Rendered(NamedTuple):
    command: list[str]
    env: dict[str, str]
    files: dict[str, str]


def backend_of(job: Job) -> Backend:
    backend: Backend = import_module(f"launcher.backends.{job.backend}").BACKEND
    return backend


def render(job: Job, site: Site) -> Rendered:
    backend = backend_of(job)
    command = [*backend.command(job), *map(backend.escape, _program(job, site, backend))]
    env = _environment(job, site, backend)
    values = {
        "job": job,
        "on_gpu": job.device == "cuda",
        "loss_scale": _loss_scale(job),
        "torch_adam": job.backend == "deepspeed" and (site.needs_torch_adam or (job.script and job.device == "cpu")),
        **backend.template_values(job),
    }
    script: dict[str, Any] = {
        "command": command,
        "env": env,
        "beside_python": os.path.join(os.path.dirname(site.python), command[0]),
        "python": site.python,
        "launcher_module": _LAUNCHER_MODULES[command[0]],
    }
    # A batch script has already run them, where they also serve gptlaunch's own start.
    script["setup"] = () if site.batch_python else job.setup
    files = {
        backend.config_name: backend.finish_config(job, fill(backend.config_name, **values)),
        "launch.sh": fill("launch.sh", job=job, config_name=backend.config_name, **script),
        **backend.extra_files(job),
    }
    if site.batch_python:
        files["job.sbatch"] = fill("job.sbatch", **sbatch_values(job, site.batch_python, site.port_is_fixed))
    return Rendered(command, env, files)


def _loss_scale(job: Job) -> dict[str, int]:
    """Every backend starts from the same fp16 loss scale, so that all skip the same steps."""
    own = {key: value for key, value in job.deepspeed_keys.get("fp16", {}).items() if value != "auto"}
    power = min(64, own.get("initial_scale_power", 12))
    return {"power": power, "initial": 2**power, "window": own.get("loss_scale_window", 500)}


def _program(job: Job, site: Site, backend: Backend) -> list[str]:
    if job.script is None:
        return boot_command(site.python, "launcher.worker.trainer")
    arguments = list(job.args)
    if job.script_args:
        from launcher.backends.megatron_args import megatron_arguments

        # The user's come last, where they override ours.
        arguments = [*megatron_arguments(job), *arguments]
    places = {"{config}": f"{job.out}/{backend.config_name}", "{out}": job.out}
    filled = [re.sub(r"\{config}|\{out}", lambda found: places[found[0]], word) for word in arguments]
    # After `--`, the launchers no longer mistake a script's flag for a shortened one of their own.
    return boot_command(site.python, "script", job.script, "--", *filled)


def boot_command(python: str, *target: str) -> list[str]:
    # -P keeps the boot script's own folder from shadowing other modules.
    return [python, "-u", "-P", str(Path(launcher.__file__).parent / "worker" / "boot.py"), *target]


def _environment(job: Job, site: Site, backend: Backend) -> dict[str, str]:
    adjustable = {
        "OMP_NUM_THREADS": str(max(1, site.cores // job.gpus)),
        # torchrun would otherwise kill ranks that are still saving, 30 seconds after a signal.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(round(job.grace)),
    }
    if job.device == "cpu":
        # glibc would hand every freed activation back to the system, and fault its pages in again at the next step.
        adjustable |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
        # The pages that it still has to fault in come 2 MB at a time.
        adjustable["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    if job.nodes == 1:
        adjustable["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
        if job.device == "cuda":
            adjustable["NCCL_SOCKET_IFNAME"] = "lo"
    passed_on = forwarded(job, site.environment) if job.launcher == "ssh" else {}
    env = {
        **{name: value for name, value in passed_on.items() if name not in job.env and not is_secret(name, value)},
        "GPTLAUNCH_JOB": in_run_folder(job, "job.json"),
        "GPTLAUNCH_CONFIG": in_run_folder(job, backend.config_name),
        **{name: site.environment.get(name, default) for name, default in adjustable.items()},
    }
    if job.backend == "deepspeed":
        env["DS_ACCELERATOR"] = job.device
    if site.side_packages:
        env["GPTLAUNCH_SIDE_PACKAGES"] = site.side_packages
    if job.device == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    elif job.launcher == "local" and job.nodes == 1 and "CUDA_VISIBLE_DEVICES" in site.environment:
        env["CUDA_VISIBLE_DEVICES"] = site.environment["CUDA_VISIBLE_DEVICES"]
    return env | stated(job)


def fill(name: str, /, **values: Any) -> str:
    return _templates().get_template(f"{name}.j2").render(values)


def shell_word(word: str) -> str:
    return word.expression if isinstance(word, FromShell) else shlex.quote(word)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(launcher.templates.__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(
        shell=shell_word, sbatch=sbatch_word, tojson=lambda value: json.dumps(value, allow_nan=False)
    )
    return templates
