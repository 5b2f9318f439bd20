"""Tokens per second and peak memory beside Hugging Face's Trainer, on GPUs if there are any.

A CPU without bf16 instructions runs the peer's bf16 through torch's slow fallback, which is too easy to beat. There,
two harder peers run too: the Trainer in fp32, and in bf16 with our stand-in for those instructions.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from launcher.backends import BACKEND_NAMES
from launcher.cluster.machine import look_at_machine
from launcher.cluster.ports import reserve_port
from launcher.results.curves import Measured, measure, read_curves

BIN = Path(sys.executable).parent
MACHINE = look_at_machine()
DEVICE = "cuda" if MACHINE.gpus.visible else "cpu"
SHAPE, SEQUENCES, STEPS = {
    "cpu": ("--layers 6 --hidden 384 --heads 6 --seq 256 --vocab 8192", 8, 6),
    "cuda": ("--layers 12 --hidden 768 --heads 12 --seq 1024 --vocab 50257", 16, 40),
}[DEVICE]
PEER = "Trainer"
PEER_IS_SLOW = DEVICE == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
PEERS = {PEER: "--precision bf16"}
if PEER_IS_SLOW:
    PEERS |= {"Trainer, fp32": "--precision fp32", "Trainer, our bf16": "--precision bf16 --widen"}
OURS = {label: f"--backend {backend}" for backend, label in BACKEND_NAMES.items()}
OURS["DeepSpeed --compile"] = "--backend deepspeed --compile"


def command(name: str, ranks: int) -> list[str]:
    steps = 2 if name == PEER and PEER_IS_SLOW else STEPS
    job = f"{SHAPE} --batch {SEQUENCES // ranks} --steps {steps} --device {DEVICE}"
    if name in OURS:
        options = f"run {job} --gpus {ranks} --data synthetic --no-save --eval-steps 0 {OURS[name]}"
        return [str(BIN / "gptlaunch"), *options.split()]
    with reserve_port() as holder:
        place = f"--nproc_per_node {ranks} --master_addr 127.0.0.1 --master_port {holder.getsockname()[1]}"
    script = Path(__file__).with_name("hf_peer.py")
    return [str(BIN / "torchrun"), *place.split(), str(script), *f"{job} {PEERS[name]}".split()]


def run(name: str, ranks: int) -> Measured:
    # torchrun would leave the peer one thread for each rank.
    env = os.environ | {"OMP_NUM_THREADS": str(max(1, MACHINE.cores // ranks))}
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([*command(name, ranks), "--out", folder], env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr}")
        return measure(read_curves(Path(folder, "metrics.jsonl")))


def compare(ranks: int, rounds: int) -> None:
    results = defaultdict(list)
    # Taking turns spreads any drift of the machine over all of them.
    for turn in range(rounds):
        for name in PEERS | OURS:
            if not (turn and name == PEER and PEER_IS_SLOW):
                results[name].append(run(name, ranks))
                print(f"  {name}: {results[name][-1].tokens_per_s:,.0f} tokens/s", file=sys.stderr)
    speed = {name: statistics.median(r.tokens_per_s for r in runs) for name, runs in results.items()}
    memory = {name: statistics.median(r.peak_memory_bytes for r in runs) for name, runs in results.items()}
    print(f"\n{ranks} {DEVICE} rank(s), {SHAPE}, {SEQUENCES} sequences a step")
    print(f"{'':20}{'tokens/s':>9}{'range':>16}{'MiB':>7}  speed and memory beside: {' | '.join(PEERS)}")
    for name, runs in results.items():
        spread = f"{min(r.tokens_per_s for r in runs):,.0f}-{max(r.tokens_per_s for r in runs):,.0f}"
        ratios = " | ".join(f"{speed[name] / speed[peer]:5.2f}x {memory[name] / memory[peer]:4.2f}x" for peer in PEERS)
        print(f"{name:20}{speed[name]:9,.0f}{spread:>16}{memory[name] / 2**20:7,.0f}  {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    for ranks in (1, 2):
        if DEVICE == "cpu" or ranks <= len(MACHINE.gpus.visible):
            compare(ranks, rounds)
    print("Targets: 1.5x the speed on the best backend, 1.0x on every one, and no more memory.")


if __name__ == "__main__":
    main()
