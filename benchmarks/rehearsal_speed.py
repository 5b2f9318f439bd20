"""Times rehearsals beside the import of their libraries, and a search beside one rehearsal."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from rehearsed import SCRIPTS, rehearse, write_models

IMPORTS = "import torch, peft; from transformers import AutoModelForCausalLM, LlamaForCausalLM, Trainer"
SCRIPT = f"--precision bf16 --script-args hf --script {SCRIPTS / 'finetune.py'} --"
# A rehearsal that takes more than this memory is ended, and its outcome is then "unknown".
LORA = "--script-memory 1.5G --hardware a100-40gb"
LORA_SCRIPT = f"{SCRIPT} --model llama-3.1-8b --method LoRA"
LARGE = f"--hardware h100-80gb --nodes 8 --gpus 8 --zero 3 --recompute full {SCRIPT} --model llama-3.1-70b"
IMPORTING, SMALL_FSDP, SMALL_DEEPSPEED = "the imports", "8B with LoRA, FSDP", "8B with LoRA, DeepSpeed"
# Each job has its options, the time that it is set beside, and the target for that ratio.
JOBS = {
    SMALL_FSDP: (f"{LORA} --backend fsdp --zero 0 --recompute full {LORA_SCRIPT}", IMPORTING, 3),
    SMALL_DEEPSPEED: (f"{LORA} --recompute full {LORA_SCRIPT}", IMPORTING, 3),
    "70B on 64 ranks, FSDP": (f"--backend fsdp {LARGE}", SMALL_FSDP, 2),
    "70B on 64 ranks, DeepSpeed": (LARGE, SMALL_DEEPSPEED, 2),
    "a search, FSDP": (f"--search --global-batch 16 {LORA} --backend fsdp --zero 0 {LORA_SCRIPT}", SMALL_FSDP, 5),
}


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def rehearse_to_its_end(folder: Path, job: str) -> None:
    found = rehearse(folder, *job.split())
    if not found.get("peak_bytes") or found["error"]:
        sys.exit(f"{job}: {found.get('error') or found['errors']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    times: dict[str, list[float]] = {name: [] for name in (IMPORTING, *JOBS)}
    with tempfile.TemporaryDirectory() as name:
        write_models(Path(name))
        for _ in range(rounds):
            times[IMPORTING].append(seconds(lambda: subprocess.run([sys.executable, "-c", IMPORTS], check=True)))
            for title, (job, _, _) in JOBS.items():
                times[title].append(seconds(lambda job=job: rehearse_to_its_end(Path(name), job)))
    medians = {title: statistics.median(values) for title, values in times.items()}
    print(f"{IMPORTING}: {medians[IMPORTING]:.1f} s")
    for title, (_, base, target) in JOBS.items():
        print(f"{title}: {medians[title]:.1f} s, {medians[title] / medians[base]:.1f} x {base} (target: {target})")


if __name__ == "__main__":
    main()
