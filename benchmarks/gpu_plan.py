"""The plan's peak memory and step time beside those of real jobs on one GPU."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from launcher.results.curves import measure, read_curves
from launcher.units import GIB

GPTLAUNCH = str(Path(sys.executable).with_name("gptlaunch"))
_GPT2 = "--preset gpt2-medium --batch 8"
_LLAMA = "--preset llama3.2-1b --seq 2048 --batch 2"
_EXPERTS = "--arch llama -l 4 -h 1024 -e 8 --seq 2048 --vocab 32000 --experts 8 --expert-ffn 2048 --batch 4"
JOBS = [
    f"{_GPT2} --backend deepspeed --zero 1",
    f"{_GPT2} --backend deepspeed --zero 2 --precision fp16",
    f"{_GPT2} --backend fsdp --zero 1 --compile",
    f"{_GPT2} --backend fsdp --zero 3 --recompute full",
    f"{_GPT2} --backend colossalai --zero 1",
    f"{_LLAMA} --backend deepspeed --zero 1 --optimizer adamw8bit",
    f"{_LLAMA} --backend deepspeed --zero 3",
    f"{_LLAMA} --backend deepspeed --zero 2 --offload optimizer",
    f"{_LLAMA} --backend fsdp --zero 1",
    f"{_LLAMA} --backend colossalai --zero 3",
    f"{_EXPERTS} --backend fsdp --zero 1",
]


def gptlaunch(command: str) -> str:
    done = subprocess.run([GPTLAUNCH, *command.split()], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"gptlaunch {command} failed:\n{done.stderr}")
    return done.stdout


def compare(job: str, hardware: str) -> str:
    options = f"{job} --accum 2 --steps 5 --data synthetic --no-save --eval-steps 0 --hardware {hardware}"
    plan = json.loads(gptlaunch(f"plan --json {options}"))
    memory = plan["memory_bytes"]
    # torch counts its tensors, and neither the CUDA context nor its allocator's cache.
    planned_bytes = memory["total"] - memory["runtime"] - memory["allocator"]
    with tempfile.TemporaryDirectory() as folder:
        gptlaunch(f"run {options} --device cuda --out {folder}")
        real = measure(read_curves(Path(folder, "metrics.jsonl")))
    return (
        f"{job}\n    {real.peak_memory_bytes / GIB:.2f} GiB, planned {planned_bytes / real.peak_memory_bytes - 1:+.1%};"
        f" {real.step_time_s:.3f} s a step, planned {plan['step_time_s'] / real.step_time_s - 1:+.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", required=True, help="The card's name in gptlaunch, such as h100-80gb.")
    hardware = parser.parse_args().hardware
    for job in JOBS:
        print(compare(job, hardware), flush=True)


if __name__ == "__main__":
    main()
