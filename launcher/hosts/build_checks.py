"""Checks that torch's build suits a host's driver and cards, and that what a job compiles at first use can be built."""

from collections.abc import Iterator

from launcher.compat.deepspeed.optimizer import compiled_op, may_use_torch_adam
from launcher.hosts.facts import Facts
from launcher.hosts.gpus import Driver, Gpu
from launcher.job.requirements import release
from launcher.job.spec import Job
from launcher.problems import Problem

# The first driver for each major version of CUDA. Within a major version, an older driver runs a newer build.
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
_TURING, _BLACKWELL = (7, 5), (10, 0)
# The first and the last torch that has each kind of wheel.
_WHEELS = {"cu126": ((2, 6), (2, 14)), "cu128": ((2, 7), (2, 11)), "cu130": ((2, 9), (99, 0))}


def check_torch_build(job: Job, facts: Facts) -> Iterator[Problem]:
    gpus, toolchain = facts.machine.gpus, facts.toolchain
    if job.device != "cuda" or not gpus.visible or not toolchain.torch_cuda:
        return
    cards, built_for = gpus.visible[: job.gpus], release(toolchain.torch_cuda)
    build = f"torch {toolchain.torch} is built for CUDA {toolchain.torch_cuda}"
    wheel = _wheel_for(job, cards, gpus.driver, toolchain.torch)
    if gpus.driver and gpus.driver.cuda[0] < built_for[0]:
        needed = _FIRST_DRIVER.get(built_for[0], "a later one")
        message = f"{build}, which needs NVIDIA driver {needed} or newer, and this is {gpus.driver.version}."
        yield Problem(f"{message} Update the driver, or {wheel}.")
    elif card := next((card for card in cards if not _has_code_for(card, toolchain.torch, built_for)), None):
        capability = ".".join(map(str, card.capability))
        yield Problem(
            f"{build}, and has no code for a {card.name} (compute capability {capability}). To fix it, {wheel}."
        )


def _has_code_for(card: Gpu, torch: str, cuda: tuple[int, ...]) -> bool:
    if card.capability < _TURING and cuda >= (13,):
        return False
    # For a build from source, we know only what its CUDA version cannot do.
    if "+cu" not in torch:
        return True
    if card.capability < _TURING and cuda >= (12, 8):
        return card.capability >= (7, 0) and (2, 8) <= release(torch) < (2, 11)
    return card.capability < _BLACKWELL or cuda >= (12, 8)


def _wheel_for(job: Job, cards: tuple[Gpu, ...], driver: Driver | None, torch: str) -> str:
    if driver and driver.cuda < (12, 0):
        return "use a torch for CUDA 11 with --script; the built-in trainer needs driver 525 or newer"
    tag = "cu126"
    if any(card.capability >= _BLACKWELL for card in cards):
        tag = "cu128" if driver and driver.cuda < (13, 0) else "cu130"
    (first, last), own = _WHEELS[tag], release(torch)
    nearest = own
    if not first <= own[:2] <= last:
        nearest = (*min(max(own[:2], first), last), 0)
    version = ".".join(map(str, nearest))
    install = f"{job.python or 'python'} -m pip install torch=={version}+{tag}"
    return f"run `{install} --extra-index-url https://download.pytorch.org/whl/{tag}`"


def lacking_to_build(op: str, facts: Facts) -> list[str]:
    """Return what a host still needs before DeepSpeed can build this extension there."""
    toolchain = facts.toolchain
    # A dry run does not start another interpreter, and so knows nothing of it.
    if facts.packages is None or op in toolchain.built_ops:
        return []
    lacking = []
    wanted_cuda = release(toolchain.torch_cuda)[:1]
    is_other_cuda = toolchain.cuda_home_major and wanted_cuda and (toolchain.cuda_home_major,) != wanted_cuda
    # DeepSpeed's CPU optimizers are plain C++, so only the fused ones need nvcc.
    needs_nvcc = op.startswith("fused")
    if needs_nvcc and not toolchain.cuda_home:
        lacking.append("nvcc (install the CUDA toolkit, or set CUDA_HOME)")
    elif needs_nvcc and is_other_cuda and not toolchain.takes_any_cuda:
        lacking.append(f"the nvcc of CUDA {wanted_cuda[0]}, as torch has it, in place of {toolchain.cuda_home}'s")
    if "cpu" not in facts.compiles_for:
        lacking.append("g++")
    if not toolchain.has_ninja:
        lacking.append("ninja on the PATH")
    if not toolchain.has_python_headers:
        lacking.append("Python.h (install python3-dev)")
    return lacking


def needs_torch_adam(job: Job, facts: Facts) -> bool:
    """Return whether DeepSpeed could not build its own Adam here, and torch's would do the same arithmetic."""
    op = compiled_op(job)
    return bool(op and may_use_torch_adam(job) and not job.setup and lacking_to_build(op, facts))


def advise_on_extensions(job: Job, facts: Facts) -> Iterator[str]:
    op = compiled_op(job)
    if op is None or not (lacking := lacking_to_build(op, facts)):
        return
    if needs_torch_adam(job, facts):
        yield f"{_describe(op, lacking)}. torch's own Adam takes its place."
    elif job.setup:
        yield f"{_describe(op, lacking)}, unless a --setup command provides that."


def check_compilers(job: Job, facts: Facts) -> Iterator[Problem]:
    # A setup command may load a compiler.
    if job.setup:
        return
    op = compiled_op(job)
    if op and not may_use_torch_adam(job) and (lacking := lacking_to_build(op, facts)):
        other_way = "train without offload"
        if job.deepspeed_keys.get("optimizer"):
            other_way = f"name another optimizer in {job.deepspeed_config}"
        yield Problem(f"{_describe(op, lacking)}. Install that, or {other_way}.")
    if job.script or not job.compile:
        return
    without = ({"compile": False},)
    if job.device == "cpu" and "cpu" not in facts.compiles_for:
        yield Problem("--compile needs a C++ compiler: install g++, or name one in CXX.", without)
    if job.device == "cuda" and "cuda" not in facts.compiles_for:
        yield Problem("--compile needs a C compiler: install gcc, or name one in CC.", without)
    if not facts.toolchain.has_python_headers:
        yield Problem("--compile needs Python.h: install python3-dev, or your system's like of it.", without)


def _describe(op: str, lacking: list[str]) -> str:
    return f"DeepSpeed builds its {op} extension at first use, and lacks {', '.join(lacking)}"
