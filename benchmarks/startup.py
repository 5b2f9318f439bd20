"""How long gptlaunch takes to answer, beside importing the two libraries that it needs, and beside accelerate."""

import sys
import tempfile
from pathlib import Path

from turns import BIN, medians

FLOOR = 'python -c "import click, jinja2"'
PEER = "accelerate --help"
ROUNDS = 11


def ours(folder: str) -> dict[str, str]:
    large = "--preset gpt3-175b -m 8 --pp 8"
    commands = {
        "--help": "--help",
        "run --help": "run --help",
        "a dry run": "run --mp 4 --gpus 8 --dry-run",
        "a job that is refused": "run --mp 3 --gpus 8",
        "a dry run of 175B": f"run {large} -g 8 -n 128 --dry-run",
    }
    for hosts in (128, 1280):
        hostfile = Path(folder, f"hosts-{hosts}")
        hostfile.write_text("".join(f"gpu{number} slots=8\n" for number in range(hosts)))
        name = f"the same with a hostfile of {hosts:,} hosts (target: under 1 s)"
        commands[name] = f"run {large} --global-batch 1920 --dry-run --hostfile {hostfile}"
    for preset, hardware in (("gpt3-175b", "a100-80gb"), ("llama3.1-405b", "h100-80gb")):
        search = f"plan --search --preset {preset} --gpus 8 --nodes 128 --hardware {hardware}"
        commands[f"plan --search for {preset} on 1,024 GPUs (target: under 2 s)"] = search
    search = "plan --search --preset qwen3-235b-a22b --gpus 8 --nodes 32 --hardware h100-80gb"
    commands["plan --search for qwen3-235b-a22b on 256 GPUs (target: under 3 s)"] = search
    return commands


def main() -> None:
    peers = {FLOOR: [sys.executable, "-c", "import click, jinja2"], PEER: [str(BIN / "accelerate"), "--help"]}
    with tempfile.TemporaryDirectory() as folder:
        commands = {name: [str(BIN / "gptlaunch"), *words.split()] for name, words in ours(folder).items()}
        times = medians(peers | commands, ROUNDS)
    for name, time in times.items():
        ratios = f"{time / times[FLOOR]:5.2f}x the imports  {times[PEER] / time:5.1f}x as fast"
        print(f"{1000 * time:6.0f} ms  {ratios}  {name}")
    print(f"Targets for help and dry runs: 3x the imports or less, and 10x as fast as {PEER} or more.")


if __name__ == "__main__":
    main()
