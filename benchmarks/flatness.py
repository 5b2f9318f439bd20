"""Step time and memory at ten times the steps and the data, and the time that a report of a million steps takes."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from turns import BIN, medians

from launcher.backends import BACKEND_NAMES
from launcher.results.curves import measure, read_curves

STEPS, TOKENS = 150, 20_000_000
JOB = "--layers 2 --hidden 128 --seq 128 --batch 8 --vocab 256 --eval-steps 0 --no-save"


def train(backend: str, factor: int, folder: Path) -> tuple[float, int, int]:
    """The median step, the rank's peak memory, and that of gptlaunch itself."""
    out = folder / f"{backend}-{factor}"
    options = f"run {JOB} --backend {backend} --steps {factor * STEPS} --data {folder / str(factor)} --out {out}"
    own_peak = 0
    with psutil.Popen([BIN / "gptlaunch", *options.split()], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        while run.poll() is None:
            own_peak = max(own_peak, run.memory_info().rss)
            time.sleep(0.5)
        if run.returncode:
            sys.exit(run.stderr.read().decode())
    measured = measure(read_curves(out / "metrics.jsonl"))
    return measured.step_time_s, measured.peak_memory_bytes, own_peak


def time_report(run: Path) -> None:
    record = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    with (run / "metrics.jsonl").open("w") as file:
        for step, loss in enumerate(np.random.default_rng(0).random(10**6).tolist(), 1):
            print(json.dumps(record | {"step": step, "loss": loss}), file=file)
    parse = f"import json; [json.loads(line) and 0 for line in open({str(run / 'metrics.jsonl')!r})]"
    report = [str(BIN / "gptlaunch"), "report", str(run), "--out", str(run / "report.html")]
    ours, peer = medians({"report": report, "parse": [sys.executable, "-c", parse]}, 3).values()
    size = (run / "report.html").stat().st_size / 1e6
    print(f"A report of a million steps: {ours:.1f} s, {ours / peer:.2f}x only parsing them with json; {size:.1f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, random = Path(name), np.random.default_rng(0)
        for factor in (1, 10):
            # A folder with train.bin, as nanoGPT writes it.
            (folder / str(factor)).mkdir()
            random.integers(256, size=factor * TOKENS, dtype=np.uint16).tofile(folder / str(factor) / "train.bin")
        print(f"{10 * STEPS:,} steps on {10 * TOKENS:,} tokens, beside a tenth of each. Target: flat.")
        for backend, label in BACKEND_NAMES.items():
            short, long = (train(backend, factor, folder) for factor in (1, 10))
            step, rank, own = (after / before for before, after in zip(short, long, strict=True))
            print(
                f"{label:11} step time {step:.2f}x  rank's memory {rank:.2f}x  gptlaunch's memory {own:.2f}x",
                flush=True,
            )
        time_report(folder / "fsdp-1")


if __name__ == "__main__":
    main()
