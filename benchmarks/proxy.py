"""The proxy executor beside a bare loop of the same calls, and a calibrated plan beside the job that it predicts."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from launcher.results.curves import measure, read_curves

GPTLAUNCH = str(Path(sys.executable).with_name("gptlaunch"))
JOB = "-g 2 -l 6 -h 384 -e 6 -q 256 --vocab 8192 -b 4"
ROUNDS = 300


def time_executor() -> None:
    """Runs on two ranks. The messages are small, which is the worst case for the executor's own cost."""
    import torch
    import torch.distributed as dist

    from launcher.job.spec import Job
    from launcher.proxy.spec import Spec, read_numbers
    from launcher.worker.probes.executor import Executor
    from launcher.worker.ranks import Ranks

    ranks = Ranks(Job(gpus=2, device="cpu", precision="fp32"))
    ops = Spec("resnet50", read_numbers("resnet50", {}), 2, 0.001, 0, 1, False).program(ranks.rank)
    executor, other = Executor(ops, ranks), 1 - ranks.rank
    buffers = [(torch.zeros(op.values), torch.zeros(op.values)) for op in ops if op.kind == "all_reduce"]

    def bare() -> None:
        for given, _ in buffers:
            dist.all_reduce(given)
        for given, received in buffers:
            receiving = dist.irecv(received, other)
            dist.send(given, other)
            receiving.wait()

    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for loop, own in zip((bare, executor.run), times, strict=True):
            began = time.perf_counter()
            loop()
            own.append(time.perf_counter() - began)
    if ranks.rank == 0:
        bare_s, ours_s = map(median, times)
        print(f"{ours_s / bare_s:.2f}x a bare loop of {1000 * bare_s:.1f} ms (target: under 1.10x)")


def gptlaunch(arguments: str, folder: str) -> str:
    return subprocess.run(
        [GPTLAUNCH, *arguments.split()], cwd=folder, capture_output=True, text=True, check=True
    ).stdout


def calibrated_errors() -> dict[str, float]:
    errors = {}
    with tempfile.TemporaryDirectory() as folder:
        gptlaunch("calibrate -g 2 --device cpu --out here.toml", folder)
        for backend in ("deepspeed", "fsdp"):
            options = f"{JOB} --backend {backend} --device cpu"
            predicted = json.loads(gptlaunch(f"plan --json --hardware here.toml {options}", folder))["step_time_s"]
            gptlaunch(f"run -s 8 --no-save --eval-steps 0 --out {backend} {options}", folder)
            errors[backend] = predicted / measure(read_curves(Path(folder, backend, "metrics.jsonl"))).step_time_s - 1
    return errors


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        gptlaunch(f"run -g 2 --device cpu --backend fsdp --out executor --script {Path(__file__).absolute()}", folder)
        print("executor:", Path(folder, "executor/logs/rank-0.log").read_text().splitlines()[-1])
    # A shared machine's speed drifts between a calibration and a run, so there are several of each, in turn.
    rounds = [calibrated_errors() for _ in range(3)]
    for backend in rounds[0]:
        errors = sorted(errors[backend] for errors in rounds)
        each = ", ".join(f"{error:+.0%}" for error in errors)
        print(f"{backend}: a calibrated plan is off by {median(errors):+.0%}, of {each} (target: within 15%)")


if __name__ == "__main__":
    time_executor() if "RANK" in os.environ else main()
