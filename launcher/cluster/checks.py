"""The rules that depend on the machine: devices, precision, memory and installed frameworks."""

import os
import re
from collections.abc import Iterator, Mapping

from launcher.cluster.machine import Machine
from launcher.job.problems import Fix, Problem
from launcher.job.spec import Job
from launcher.plan.hardware import GIB

FRAMEWORKS = ("torch", "deepspeed", "colossalai", "bitsandbytes")
_BF16_CAPABILITY = (8, 0)
_SMALL_SHARED_MEMORY = GIB // 2


def choose_device(asked: str, is_elsewhere: bool, machine: Machine | None) -> str:
    if asked != "auto":
        return asked
    return "cuda" if is_elsewhere or machine is None or machine.gpus.visible or machine.gpus.fault else "cpu"


def card_without_bf16(machine: Machine, gpus: int) -> str | None:
    for gpu in machine.gpus.visible[:gpus]:
        if gpu.capability < _BF16_CAPABILITY:
            return f"{gpu.name} (compute capability {gpu.capability[0]}.{gpu.capability[1]})"
    return None


def check_devices(job: Job, machine: Machine) -> Iterator[Problem]:
    if job.device != "cuda":
        return
    gpus, on_cpu = machine.gpus, {"device": "cpu"}
    if gpus.fault:
        yield Problem(f"The NVIDIA GPUs cannot be used: {gpus.fault}. See nvidia-smi.", (on_cpu,))
    elif len(gpus.visible) < job.gpus:
        count = len(gpus.visible)
        chosen = "" if gpus.selection is None else f" with CUDA_VISIBLE_DEVICES={gpus.selection}"
        fewer: list[Fix] = [{"gpus": count}] if count and count * job.nodes % (job.mp * job.pp) == 0 else []
        yield Problem(
            f"--gpus is {job.gpus}, and {count} GPU{' is' if count == 1 else 's are'} visible{chosen}.",
            (*(fewer or [{"gpus": count, "mp": 1, "pp": 1}] * (count > 0)), on_cpu),
            reads=("gpus",),
        )
    if job.precision == "bf16" and (card := card_without_bf16(machine, job.gpus)):
        yield Problem(f"--precision bf16 needs compute capability 8.0, and this is a {card}.", ({"precision": "fp16"},))


def advise_on_shared_memory(job: Job, machine: Machine) -> Iterator[str]:
    shared = machine.shared_memory_bytes
    if job.gpus > 1 and shared is not None and 0 < shared < _SMALL_SHARED_MEMORY:
        yield (
            f"/dev/shm has only {shared // 2**20} MB, and ranks that run out of it die of SIGBUS. "
            "In Docker, add --shm-size=8g or --ipc=host."
        )


def advise_on_wandb(job: Job, environment: Mapping[str, str]) -> Iterator[str]:
    needs_no_key = environment.get("WANDB_MODE", "online") != "online" or "WANDB_IDENTITY_TOKEN_FILE" in environment
    logins = os.path.expanduser(environment.get("NETRC", "~/.netrc"))
    if job.wandb and not (job.script or needs_no_key or environment.get("WANDB_API_KEY") or os.path.exists(logins)):
        yield "Without a login, --wandb will stay offline. Run `wandb login`, or set WANDB_API_KEY."


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version.partition("+")[0])[:3])


def _needs(job: Job) -> Iterator[tuple[str, str, str]]:
    """Package, lowest version, and what needs it."""
    if job.script:
        yield "torch", "1.10", "--script"
    else:
        yield from _needs_of_trainer(job)
    if job.backend == "colossalai":
        yield "colossalai", "0.5", "--backend colossalai"
    if job.backend == "deepspeed":
        if (optimizer := job.deepspeed_keys.get("optimizer", {}).get("type")) in ("MuAdam", "MuAdamW", "MuSGD"):
            yield "mup", "1.0", f"the {optimizer} optimizer"
        if job.precision == "bf16":
            yield "deepspeed", "0.6.0", "--precision bf16"
        yield (
            ("deepspeed", "0.3", "--backend deepspeed")
            if job.script
            else ("deepspeed", "0.20.3", "the built-in trainer")
        )


def _needs_of_trainer(job: Job) -> Iterator[tuple[str, str, str]]:
    # ColossalAI's own pins bring torch 2.5.
    yield "torch", "2.5" if job.backend == "colossalai" else "2.11", f"--backend {job.backend}"
    yield "numpy", "1.20", "the trainer"
    yield "safetensors", "0.4", "the trainer"
    if job.optimizer == "adamw8bit":
        yield "bitsandbytes", "0.50", "--optimizer adamw8bit"
    if job.tensorboard:
        yield "tensorboard", "2.18", "--tensorboard"
    if job.wandb:
        yield "wandb", "0.19", "--wandb"
    if job.compile:
        yield "torch", "2.11", "--compile"


def check_packages(job: Job, versions: Mapping[str, str]) -> Iterator[Problem]:
    python, missing = job.python or "python", set()
    for package, lowest, user in _needs(job):
        found = versions.get(package)
        if package in missing or found == "" or (found and release(found) >= release(lowest)):
            continue
        state = f"{found} is installed" if found else "it is not installed"
        remedy = f"{python} -m pip install '{package}>={lowest}'"
        if package == "colossalai":
            remedy = "gptlaunch setup colossalai"
        if found is None:
            missing.add(package)
        yield Problem(f"{user[0].upper()}{user[1:]} needs {package} {lowest} or newer, and {state}. Run `{remedy}`.")
    if job.device == "cuda" and versions.get("torch", "").endswith("+cpu"):
        message = f"torch {versions['torch']} is built without CUDA. Install a CUDA build to train on GPUs."
        yield Problem(message, ({"device": "cpu"},))
