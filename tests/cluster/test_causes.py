"""Failures as the libraries word them, and the cause that each is given."""

import pytest

from launcher.store.run.folder import RunFolder
from launcher.store.run.status import ExitRecord
from launcher.supervisor.failures import first_failure

STACK = "".join(f"frame #{n}: <unknown function> + 0x{n:x} (0x7f00 in libtorch_cuda.so)\n" for n in range(60))
ABORT, EXIT = {"code": -6}, {"code": 1}


def failure_of(record, log="", earlier_log=""):
    folder = RunFolder("run")
    folder.logs.mkdir(parents=True)
    folder.rank_log(0).write_text(earlier_log + log)
    return first_failure([ExitRecord(rank="0", time=0, log_offset=len(earlier_log), **record)], folder, lambda _: "")


def raised(error):
    return {"code": 1, "error": error}


@pytest.mark.parametrize(
    ("record", "logged", "cause", "may_pass"),
    [
        (ABORT, "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)", "busy or stuck", True),
        (ABORT, "CUDA error: uncorrectable ECC error encountered", "GPU is faulty", True),
        (ABORT, "CUDA error: device-side assert triggered", "kernel failed", True),
        (ABORT, "", "native code", True),
        (
            raised("DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:3356, unhandled system error"),
            "misc/ibvwrap.cc:117 NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
            "ulimit -Hl",
            True,
        ),
        (EXIT, "OSError: [Errno 24] Too many open files", "ulimit -Hn", True),
        (raised("OSError: [Errno 24] Too many open files"), "", "ulimit -Hn", False),
        (
            ABORT,
            "CUDA out of memory, so trying less\nWatchdog caught collective operation timeout",
            "busy or stuck",
            True,
        ),
        (
            raised("RuntimeError: The NVIDIA driver on your system is too old (found version 12040)"),
            "",
            "driver",
            False,
        ),
        (raised("CUDA error: no kernel image is available for execution on the device"), "", "without code", False),
        (
            raised("RuntimeError: unable to write to file </torch_7_1_0>: No space left on device (28)"),
            "",
            "/dev/shm",
            True,
        ),
        (
            raised("DistBackendError: NCCL error in: NCCLUtils.cpp:94, unhandled system error"),
            "NCCL WARN Error: failed to extend /dev/shm/nccl-a1B2c3 to 9637892 bytes",
            "/dev/shm",
            True,
        ),
        (raised("OSError: [Errno 28] No space left on device: 'model.bin'"), "", "disk is full", False),
        (raised("RuntimeError: Error building extension 'fused_adam'"), "", "could not be built", False),
        (raised("ModuleNotFoundError: No module named 'trl'"), "CUDA out of memory, so trying less", "lacks a", True),
    ],
    ids=lambda value: str(value)[:25],
)
def test_the_cause_is_found_also_far_up_the_log(record, logged, cause, may_pass):
    failure = failure_of(record, f"{logged}\n{STACK}")
    assert cause in failure.cause
    assert failure.may_pass == may_pass


def test_an_earlier_attempts_error_is_not_this_ones():
    assert "native code" in failure_of(ABORT, earlier_log="CUDA error: uncorrectable ECC error encountered\n").cause
