"""Sets the memory and step time that `rehearse` and `plan` predict beside those of real jobs on one GPU."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil
import pynvml
from rehearsed import SCRIPTS, rehearse, write_models

from launcher.results.curves import measure, read_curves
from launcher.units import GIB

GPTLAUNCH = str(Path(sys.executable).with_name("gptlaunch"))
_BRIEF = "--accum 2 --steps 5 --data synthetic --no-save --eval-steps 0"
_GPT2 = f"{_BRIEF} --preset gpt2-medium --batch 8"
_LLAMA = f"{_BRIEF} --preset llama3.2-1b --seq 2048 --batch 2"
_EXPERTS = f"{_BRIEF} --arch llama -l 4 -h 1024 -e 8 --seq 2048 --vocab 32000 --experts 8 --expert-ffn 2048 --batch 4"
_HF = "--precision bf16 --accum 2 --steps 5 --no-save --script-args hf --script"
_TRAINER = f"{_HF} {SCRIPTS / 'finetune.py'} -- --model"
_TRL = f"{_HF} {SCRIPTS / 'trl_sft.py'} -- --attention sdpa --length 2048 --model"
_LOOP = f"--backend fsdp --script {SCRIPTS / 'peft_loop.py'} --"
_DDP = "--backend fsdp --zero 0"
JOBS = {
    "GPT-2 medium, DeepSpeed ZeRO 1": f"{_GPT2} --backend deepspeed --zero 1",
    "GPT-2 medium, DeepSpeed ZeRO 2, fp16": f"{_GPT2} --backend deepspeed --zero 2 --precision fp16",
    "GPT-2 medium, FSDP ZeRO 1, compiled": f"{_GPT2} --backend fsdp --zero 1 --compile",
    "GPT-2 medium, FSDP ZeRO 3, recomputed": f"{_GPT2} --backend fsdp --zero 3 --recompute full",
    "GPT-2 medium, ColossalAI ZeRO 1": f"{_GPT2} --backend colossalai --zero 1",
    "Llama 1B, DeepSpeed ZeRO 1, 8-bit AdamW": f"{_LLAMA} --backend deepspeed --zero 1 --optimizer adamw8bit",
    "Llama 1B, DeepSpeed ZeRO 3": f"{_LLAMA} --backend deepspeed --zero 3",
    "Llama 1B, DeepSpeed ZeRO 2, offloaded": f"{_LLAMA} --backend deepspeed --zero 2 --offload optimizer",
    "Llama 1B, FSDP ZeRO 1": f"{_LLAMA} --backend fsdp --zero 1",
    "Llama 1B, ColossalAI ZeRO 3": f"{_LLAMA} --backend colossalai --zero 3",
    "8 experts, FSDP ZeRO 1": f"{_EXPERTS} --backend fsdp --zero 1",
    "Trainer, Llama 1B, ZeRO 2": f"--zero 2 {_TRAINER} llama-3.2-1b",
    "Trainer, Llama 1B, ZeRO 3": f"--zero 3 {_TRAINER} llama-3.2-1b",
    "Trainer, Llama 1B, FSDP": f"--backend fsdp --zero 3 {_TRAINER} llama-3.2-1b",
    "Trainer, Llama 1B, DDP, eager attention": f"{_DDP} {_TRAINER} llama-3.2-1b --attention eager --length 1024",
    "Trainer, 8 experts, DDP": f"{_DDP} --batch 4 {_TRAINER} mixtral-small",
    "Trainer, Llama 3B, LoRA, ZeRO 1": f"--zero 1 {_TRAINER} llama-3.2-3b --method LoRA",
    "Trainer, Llama 8B, LoRA, recomputed": f"{_DDP} --recompute full {_TRAINER} llama-3.1-8b --method LoRA",
    "Trainer, Llama 8B, QLoRA, recomputed": f"{_DDP} --recompute full {_TRAINER} llama-3.1-8b --method QLoRA",
    "TRL, Llama 1B": f"{_DDP} --batch 4 {_TRL} llama-3.2-1b --method full",
    "TRL, Llama 3B, LoRA": f"{_DDP} --batch 4 {_TRL} llama-3.2-3b --method LoRA",
    "a plain loop, Llama 3B, DoRA": f"{_LOOP} llama-3.2-3b 654 r=32 q_proj v_proj DoRA",
}
_WRITE_WEIGHTS = """
import sys, torch, transformers
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
with torch.device("cuda"):
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
"""


class Figures(NamedTuple):
    tensor_bytes: int
    # This adds the allocator's cache, the CUDA context and NCCL.
    process_bytes: int
    step_time_s: float | None


def write_weights(model: Path) -> None:
    """Give a model random weights, which a real run needs and a rehearsal does not."""
    if not any(model.glob("*.safetensors")):
        subprocess.run([sys.executable, "-c", _WRITE_WEIGHTS, model], check=True, capture_output=True)


def card_bytes_of(launch: psutil.Process) -> int:
    with contextlib.suppress(psutil.NoSuchProcess):
        pids = {process.pid for process in launch.children(recursive=True)}
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        return sum(user.usedGpuMemory or 0 for user in users if user.pid in pids)
    return 0


def real(folder: Path, options: list[str]) -> Figures:
    most = 0
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as log:
        command = [GPTLAUNCH, "run", "--device", "cuda", "--out", out, *options]
        launch = psutil.Popen(command, cwd=folder, stdout=log, stderr=log)
        while launch.poll() is None:
            most = max(most, card_bytes_of(launch))
            with contextlib.suppress(psutil.TimeoutExpired):
                launch.wait(0.1)
        if launch.returncode:
            log.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{log.read()}")
        found = measure(read_curves(Path(out, "metrics.jsonl")))
    return Figures(found.peak_memory_bytes, most, found.step_time_s)


def rehearsed(folder: Path, options: list[str]) -> Figures:
    found = rehearse(folder, *options)
    if not found.get("peak_bytes"):
        raise RuntimeError(f"The rehearsal gave no peak: {found}")
    beside_torch = found["overhead_bytes"]["cuda_context"] + found["overhead_bytes"]["nccl"]
    return Figures(found["peak_bytes"], found["reserved_bytes"] + beside_torch, found["step_time_s"])


def planned(options: list[str]) -> Figures:
    plan = json.loads(subprocess.run([GPTLAUNCH, "plan", "--json", *options], capture_output=True, check=True).stdout)
    memory = plan["memory_bytes"]
    return Figures(memory["total"] - memory["runtime"] - memory["allocator"], memory["total"], plan["step_time_s"])


def row(name: str, truth: Figures, *forecasts: Figures | None) -> str:
    cells = [name]
    for place, value in enumerate(truth):
        is_time = truth._fields[place] == "step_time_s"
        cells.append(f"{value:.3f} s" if is_time else f"{value / GIB:.2f} GiB")
        cells += [f"{forecast[place] / value - 1:+.1%}" if forecast else "" for forecast in forecasts]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", required=True, help="The card's name in gptlaunch, such as h100-80gb.")
    parser.add_argument("--only", default="", help="Run only the jobs whose names contain this.")
    asked = parser.parse_args()
    pynvml.nvmlInit()
    print("| job" + "".join(f" | {what} | rehearsed | planned" for what in ("tensors", "process", "step")) + " |")
    print("|---" * 10 + "|")
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        write_models(folder)
        for name in filter(lambda name: asked.only in name, JOBS):
            options = ["--hardware", asked.hardware, "--gpus", "1", *JOBS[name].split()]
            for model in folder.iterdir():
                if model.name in options:
                    write_weights(model)
            plan = None if "--script" in options else planned(options)
            print(row(name, real(folder, options), rehearsed(folder, options), plan), flush=True)


if __name__ == "__main__":
    main()
