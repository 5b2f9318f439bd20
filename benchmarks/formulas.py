"""Sets the planner's memory formulas beside rehearsals of the built-in trainer, for 30 seeded jobs."""

import argparse
import json
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from rehearsed import rehearse

GIB = 2**30
DENSE = ("gpt3-6.7b", "gpt3-1.3b", "llama3.1-8b", "llama3.1-70b", "qwen2.5-7b", "qwen3-32b", "llama3.2-1b")
SPARSE = ("mixtral-8x7b", "qwen3-30b-a3b")


def drawn_job(draw: random.Random, number: int) -> str:
    has_experts = number % 4 == 0
    mp, pp = draw.choice((1, 1, 2, 4)), draw.choice((1, 1, 2, 4))
    job = f"--preset {draw.choice(SPARSE if has_experts else DENSE)} --layers 8 --gpus 8 --nodes {draw.choice((2, 4))}"
    job += f" --backend {('deepspeed', 'fsdp', 'colossalai')[number % 3]} --zero {number // 3 % 4} --mp {mp} --pp {pp}"
    job += f" --seq {draw.choice((2048, 4096))} --batch {draw.choice((1, 2, 4))} --accum {pp * draw.choice((1, 2))}"
    job += f" --recompute {draw.choice(('none', 'selective', 'full'))}"
    if has_experts:
        job += f" --ep {draw.choice((1, 2, 4))}"
    if number % 5 == 0:
        job += " --cp 2"
    if mp > 1 and draw.random() < 0.5:
        job += " --sequence-parallel"
    return f"{job} --hardware h100-80gb"


def planned_jobs(seed: int, count: int) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield jobs that the rules accept, with the planner's bytes for their tensors."""
    draw = random.Random(seed)
    for number in range(count):
        plan: dict = {}
        while "memory_bytes" not in plan:
            job = drawn_job(draw, number)
            command = [sys.executable, "-m", "launcher", "plan", "--json", *job.split()]
            plan = json.loads(subprocess.run(command, capture_output=True).stdout)
        parts = plan["memory_bytes"]
        yield job, {name: size for name, size in parts.items() if name not in ("total", "runtime", "allocator")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument("--save", type=Path, help="Write both sides' parts to this file, as JSON.")
    options = parser.parse_args()
    errors, saved = [], {}
    for job, parts in planned_jobs(options.seed, options.jobs):
        found = rehearse(Path(), *job.split())
        saved[job] = {"plan": parts, "rehearsal": found}
        if not found["peak_bytes"]:
            print(f"{job}: {found['error']}", flush=True)
            continue
        # The planner counts cuBLAS's workspaces with the runtime.
        peak = found["peak_bytes"] - found["memory_bytes"].get("workspaces", 0)
        errors.append(sum(parts.values()) / peak - 1)
        print(f"{errors[-1]:+6.1%} of {peak / GIB:5.1f} GiB  {job}", flush=True)
    print(f"The median error is {statistics.median(map(abs, errors)):.1%}, the worst {max(map(abs, errors)):.1%}.")
    if options.save:
        options.save.write_text(json.dumps(saved))


if __name__ == "__main__":
    main()
