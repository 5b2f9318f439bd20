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
LORA = "--script-memory 1.5G --hardware a100-40gb --backend fsdp --zero 0"
LORA_SCRIPT = f"{SCRIPT} --model llama-3.1-8b --method LoRA"
LARGE = "--hardware h100-80gb --nodes 8 --gpus 8 --zero 3 --recompute full"
JOBS = {
    "8B, LoRA": f"{LORA} --recompute full {LORA_SCRIPT}",
    "70B on 64 ranks, FSDP": f"{LARGE} --backend fsdp {SCRIPT} --model llama-3.1-70b",
    "70B on 64 ranks, DeepSpeed": f"{LARGE} {SCRIPT} --model llama-3.1-70b",
    "a search for the 8B job": f"--search --global-batch 16 {LORA} {LORA_SCRIPT}",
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
    times: dict[str, list[float]] = {name: [] for name in ("the imports", *JOBS)}
    with tempfile.TemporaryDirectory() as name:
        write_models(Path(name))
        for _ in range(rounds):
            times["the imports"].append(seconds(lambda: subprocess.run([sys.executable, "-c", IMPORTS], check=True)))
            for title, job in JOBS.items():
                times[title].append(seconds(lambda job=job: rehearse_to_its_end(Path(name), job)))
    medians = {title: statistics.median(values) for title, values in times.items()}
    print(f"the imports: {medians['the imports']:.1f} s")
    for title, target in zip(JOBS, (3, 2, 2, 5), strict=True):
        base = "the imports" if title == "8B, LoRA" else "8B, LoRA"
        print(f"{title}: {medians[title]:.1f} s, {medians[title] / medians[base]:.1f} x {base} (target: {target})")


if __name__ == "__main__":
    main()
