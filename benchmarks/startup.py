"""How long gptlaunch takes to answer, as a multiple of importing the two libraries that it cannot do without."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GPTLAUNCH = str(Path(sys.executable).with_name("gptlaunch"))
PEER = 'python -c "import click, jinja2"'
TARGET = 3.0
ROUNDS = 11
COMMANDS = {PEER: [sys.executable, "-c", "import click, jinja2"]} | {
    f"gptlaunch {arguments}": [GPTLAUNCH, *arguments.split()]
    for arguments in (
        "--help",
        "run --help",
        "run --mp 4 --gpus 8 --dry-run",
        "run --mp 3 --gpus 8",
        "run --preset gpt3-175b -m 8 --pp 8 -g 8 -n 128 --dry-run",
    )
}


def seconds(command: list[str]) -> float:
    began = time.perf_counter()
    code = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).returncode
    assert code in (0, 2), command
    return time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for hosts in (128, 1280):
            hostfile = Path(folder, f"hosts-{hosts}")
            hostfile.write_text("".join(f"gpu{number} slots=8\n" for number in range(hosts)))
            options = f"run --preset gpt3-175b -m 8 --pp 8 --global-batch 1920 --dry-run --hostfile {hostfile}"
            COMMANDS[f"the same with a hostfile of {hosts:,} hosts (target: under 1 s)"] = [GPTLAUNCH, *options.split()]
        search = "plan --search --preset gpt3-175b --gpus 8 --nodes 128 --hardware a100-80gb"
        COMMANDS[f"gptlaunch {search} (target: under 2 s)"] = [GPTLAUNCH, *search.split()]
        compare()


def compare() -> None:
    # Taking turns spreads any drift of the machine over all the commands.
    rounds = [{name: seconds(command) for name, command in COMMANDS.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in COMMANDS}
    for name, median in medians.items():
        print(f"{1000 * median:6.0f} ms  {median / medians[PEER]:4.2f}x  {name}")
    print(f"Target: {TARGET:g}x or less.")


if __name__ == "__main__":
    main()
