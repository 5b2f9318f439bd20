"""How long `list` takes over a thousand runs, beside a loop that only reads the same files."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from turns import BIN, medians

RUNS = 1000
STEPS = 1000
ROUNDS = 5
PEER = """
import json, pathlib
for run in pathlib.Path("runs").iterdir():
    json.loads((run / "job.json").read_bytes())
    json.loads((run / "status.json").read_bytes())
    json.loads((run / "metrics.jsonl").read_bytes().splitlines()[-1])
"""


def write_runs(folder: Path) -> None:
    first = folder / "runs/0"
    tiny = f"run -l 2 -h 32 -e 4 -q 16 --backend fsdp --precision fp32 --steps {STEPS} --no-save --out {first}"
    subprocess.run([BIN / "gptlaunch", *tiny.split()], check=True, capture_output=True)
    for number in range(1, RUNS):
        shutil.copytree(first, folder / f"runs/{number}", ignore=shutil.ignore_patterns("logs", "data"))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_runs(Path(folder))
        listing = [str(BIN / "gptlaunch"), "list"]
        found = json.loads(subprocess.check_output([*listing, "--json"], cwd=folder))["runs"]
        if [row["step"] for row in found] != [STEPS] * RUNS:
            sys.exit("list did not find every run.")
        times = medians({"list": listing, "peer": [sys.executable, "-c", PEER]}, ROUNDS, folder)
    print(f"list over {RUNS:,} runs: {times['list']:.2f} s, {times['list'] / times['peer']:.1f} times a bare loop's")


if __name__ == "__main__":
    main()
