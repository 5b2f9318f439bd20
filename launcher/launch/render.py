"""Renders a job's files, command and environment. A pure function of the job and its `Site`."""

import os
from pathlib import Path
from typing import NamedTuple

import launcher
from launcher.backends import backend_of
from launcher.job.environment import stated
from launcher.job.spec import Job
from launcher.launchers.base import Launcher
from launcher.templating import fill, in_run_folder


class Site(NamedTuple):
    """The facts about where a job runs that end up in its files."""

    python: str
    cores: int
    launcher: Launcher
    side_packages: str | None = None
    port_is_fixed: bool = False
    # False if a host lacks the compilers for the framework's own Adam.
    can_build_optimizer: bool = True


class Rendered(NamedTuple):
    command: list[str]
    env: dict[str, str]
    files: dict[str, str]


def render(job: Job, site: Site) -> Rendered:
    backend = backend_of(job)
    starter = backend.starter
    program = job.program.boot_arguments(job, f"{job.out}/{backend.config_name}")
    command = starter.command(job, site.launcher.rendezvous(job), boot_command(site.python, *program))
    env = _environment(job, site)
    config = fill(
        backend.config_name,
        job=job,
        on_gpu=job.device == "cuda",
        loss_scale=_loss_scale(job),
        **backend.template_values(job, can_build_optimizer=site.can_build_optimizer),
    )
    launch_script = fill(
        "launch.sh",
        job=job,
        config_name=backend.config_name,
        setup=site.launcher.setup_commands(job),
        env=env,
        starter=starter,
        python=site.python,
        beside_python=os.path.join(os.path.dirname(site.python), starter.name),
        command=command,
    )
    files = {
        backend.config_name: backend.finish_config(job, config),
        "launch.sh": launch_script,
        **starter.files(job),
        **site.launcher.files(job, port_is_fixed=site.port_is_fixed),
    }
    return Rendered(command, env, files)


def _loss_scale(job: Job) -> dict[str, int]:
    """Every backend starts from the same fp16 loss scale, so that all skip the same steps."""
    own = {key: value for key, value in job.deepspeed_keys.get("fp16", {}).items() if value != "auto"}
    power = min(64, own.get("initial_scale_power", 12))
    return {"power": power, "initial": 2**power, "window": own.get("loss_scale_window", 500)}


def boot_command(python: str, *target: str) -> list[str]:
    # -P keeps the boot script's own folder from shadowing other modules.
    return [python, "-u", "-P", str(Path(launcher.__file__).parent / "worker" / "boot.py"), *target]


def _environment(job: Job, site: Site) -> dict[str, str]:
    backend = backend_of(job)
    users_own = site.launcher.environment
    env = {
        **site.launcher.exported(job),
        "GPTLAUNCH_JOB": in_run_folder(job.out, "job.json"),
        "GPTLAUNCH_CONFIG": in_run_folder(job.out, backend.config_name),
        **{name: users_own.get(name, default) for name, default in _adjustable_variables(job, site).items()},
        **backend.environment(job),
    }
    if site.side_packages:
        env["GPTLAUNCH_SIDE_PACKAGES"] = site.side_packages
    if job.device == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    elif site.launcher.is_local and job.nodes == 1 and "CUDA_VISIBLE_DEVICES" in users_own:
        env["CUDA_VISIBLE_DEVICES"] = users_own["CUDA_VISIBLE_DEVICES"]
    return env | stated(job)


def _adjustable_variables(job: Job, site: Site) -> dict[str, str]:
    """Those for which the user's own value wins."""
    variables = {
        "OMP_NUM_THREADS": str(max(1, site.cores // job.gpus)),
        # torchrun would otherwise kill ranks that are still saving, 30 seconds after a signal.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(round(job.grace)),
    }
    if job.device == "cpu":
        # glibc would hand every freed activation back to the system, and fault its pages in again at the next step.
        variables |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
        # The pages that it still has to fault in come 2 MB at a time.
        variables["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    if job.nodes == 1:
        variables["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
        if job.device == "cuda":
            variables["NCCL_SOCKET_IFNAME"] = "lo"
    return variables
