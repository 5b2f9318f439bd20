"""Finds the likely cause of a failure from its error and from the log around it."""

import re
from typing import NamedTuple


class Cause(NamedTuple):
    pattern: str
    text: str
    # False if running again would only fail in the same way.
    may_pass: bool = True


_LESS_MEMORY = "Lower --batch, or add --recompute full, a higher --zero or more ranks."
_SHARED_MEMORY = "/dev/shm is full (in Docker, add --shm-size=8g)"
RAISE_LOCKED_MEMORY = (
    "Have the hard limit (`ulimit -Hl`) made unlimited: by LimitMEMLOCK=infinity for slurmd, by memlock in "
    "/etc/security/limits.conf for ssh, or by the capability IPC_LOCK in a container."
)
TIMED_OUT = Cause(
    r"Watchdog caught collective operation timeout|Timed out waiting \d+ ?ms for|wait timeout after \d+ ?ms",
    "a rank was busy or stuck for longer than the process group waits. If that work is meant to take so long, raise "
    "the script's own limit: --ddp_timeout SECONDS after -- for the Trainer, or timeout= in init_process_group.",
)
OUT_OF_MEMORY = Cause(
    r"out of memory|OutOfMemory|can't allocate memory|MemoryError", f"the job does not fit. {_LESS_MEMORY}"
)
MISSING_PACKAGE = Cause(r"ModuleNotFoundError|ImportError", "the workers' Python lacks a package, or has a broken one.")
FULL_DISK = Cause(r"No space left|quota exceeded|File too large", "the disk is full. Make room, and resume.", False)

# These patterns leave little doubt wherever they appear, so the log is searched for them too.
_TELLING = (
    Cause(
        r"uncorrectable (ECC|NVLink) error|cudaErrorECCUncorrectable|GPU has fallen off the bus",
        "a GPU is faulty. See `nvidia-smi -q -d ECC` on that node, and have it reset or taken out.",
    ),
    Cause(
        r"NVIDIA driver on your system is too old|driver version is insufficient|unsupported toolchain"
        r"|unsupported display driver|forward compatibility was attempted",
        "the NVIDIA driver does not suit this build of torch. `gptlaunch doctor` names a wheel that it does.",
        False,
    ),
    Cause(
        r"no kernel image is available",
        "torch, or an extension, was built without code for this GPU. `gptlaunch doctor` names a wheel that has it.",
        False,
    ),
    Cause(
        r"Too many open files",
        "a rank ran out of file descriptors. Raise the hard limit (`ulimit -Hn`) on every node.",
        False,
    ),
    Cause(
        r"(/dev/shm|</torch_|shared memory).{0,200}No space left|No space left.{0,200}/dev/shm"
        r"|(insufficient|out of) shared memory|(failed to extend|while creating shared memory segment) /dev/shm",
        f"{_SHARED_MEMORY}.",
    ),
    Cause(r"CUDA (error: )?out of memory|Cuda failure.{0,9}out of memory", OUT_OF_MEMORY.text),
    Cause(
        r"device-side assert|illegal memory access",
        "a GPU kernel failed, often at an index out of range. CUDA_LAUNCH_BLOCKING=1 shows which.",
    ),
    Cause(
        r"ibv_(reg_mr|create_cq|create_qp)\w* failed.{0,40}Cannot allocate memory",
        f"NCCL may not lock enough memory. {RAISE_LOCKED_MEMORY}",
        False,
    ),
    TIMED_OUT,
    Cause(r"watchdog got stuck", "a GPU or its driver has stopped answering. See `nvidia-smi` on that node."),
    Cause(
        r"CUDA_HOME does not exist|Unable to JIT load|Error building extension|Python\.h: No such file",
        "code that is compiled at first use could not be built. `gptlaunch doctor` says what is missing.",
        False,
    ),
)
# A healthy log can hold these patterns too, so they count only in the error itself.
_GENERAL = (
    FULL_DISK,
    Cause(r"SIGKILL", f"the system ran out of host memory and ended it, unless someone else did. {_LESS_MEMORY}"),
    Cause(r"SIGBUS", f"{_SHARED_MEMORY}, or a mapped file shrank."),
    OUT_OF_MEMORY,
    Cause(r"address already in use|EADDRINUSE", "another program took the port. Leave --port out to get a free one."),
    Cause(
        r"_cuda_setDevice|not compiled with CUDA|No CUDA GPUs|Found no NVIDIA driver|NCCL is only supported with GPUs"
        r"|have NCCL built in",
        "the script needs CUDA, and its ranks have no GPU. Launch it on GPUs, or have it choose the CPU and gloo.",
        False,
    ),
    Cause(
        r"wandb.*(No API key|api_key not configured)",
        "the script reports to W&B, as transformers 4 does unasked. Add `-- --report_to none`, or `wandb login`.",
        False,
    ),
    MISSING_PACKAGE,
    Cause(
        r"loss scale already at minimum", "fp16 gradients overflow at any scale. Lower --lr, or use --precision bf16."
    ),
    Cause(
        r"DeepSpeed config values that mismatch TrainingArguments",
        'the Trainer\'s arguments differ from the DeepSpeed config. Write "auto" for those keys in the file of -d. '
        "With --no-integrations, also use --script-args hf.",
        False,
    ),
    Cause(r"ValidationError.{0,99}(DeepSpeed|Config)", "DeepSpeed rejects a value in ds_config.json."),
    Cause(r"NCCL|Timed out", "the ranks cannot reach one another. NCCL_DEBUG=INFO puts details in the logs."),
    Cause(r"SIGILL", "a library uses instructions that this CPU lacks. Check that torch suits it."),
    Cause(r"SIGSEGV|SIGABRT|SIGFPE", "a crash in native code. Its log may show in which library."),
)
# These errors only pass on what a library has logged before.
_VAGUE = re.compile(r"ended by SIG(ABRT|SEGV|TERM)|exited with code|NCCL|CUDA|DistBackendError|no GPUs", re.IGNORECASE)


def likely_cause(error: str, log_text: str = "") -> Cause | None:
    if cause := _first_that_fits(_TELLING, error):
        return cause
    if _VAGUE.search(error):
        for line in reversed(log_text.splitlines()):
            if cause := _first_that_fits(_TELLING, line):
                # A script may log an error that it has handled, so the log alone never rules out a restart.
                return cause._replace(may_pass=True)
    return _first_that_fits(_GENERAL, error)


def _first_that_fits(causes: tuple[Cause, ...], text: str) -> Cause | None:
    return next((cause for cause in causes if re.search(cause.pattern, text, re.IGNORECASE)), None)
