"""Times a second submission with --on after a one-line edit, beside `rsync` followed by `ssh sbatch`.

The link's round trip takes 50 ms. It starts an sshd and a Slurm of its own, and so needs root, and rsync.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.commands import GPTLAUNCH, words
from tests.support.laptop import Laptop
from tests.support.projects import commit_all

ROUNDS = 9
ROUND_TRIP_S = 0.05
JOB = f"--backend fsdp --device cpu --python {sys.executable} --script train.py --partition main --memory 1G"


def seconds(laptop: Laptop, *commands: str) -> float:
    began = time.perf_counter()
    for command in commands:
        done = subprocess.run(words(laptop.head.prefix, command), env=os.environ | laptop.env, capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())
    return time.perf_counter() - began


def by_hand(laptop: Laptop, ssh: str) -> list[str]:
    name = Path.cwd().name
    return [
        f"rsync -az --exclude .git --exclude runs -e '{ssh}' ./ login:{name}/",
        f"{ssh} login 'cd {name}; env SLURM_CONF={laptop.folder}/slurm.conf sbatch --hold job.sbatch'",
    ]


def measure(laptop: Laptop, files: int) -> None:
    for number in range(files):
        Path(f"package_{number // 50}").mkdir(exist_ok=True)
        Path(f"package_{number // 50}/module_{number}.py").write_text(f"NUMBER = {number}\n" * 200)
    Path("job.sbatch").write_text("#!/bin/sh\npython3 train.py\n")
    Path("train.py").write_text("print(0)\n")
    commit_all()
    sharing = f"ssh -o ControlMaster=auto -o ControlPath={laptop.folder}/peer -o ControlPersist=1h"
    sides = {
        "ours": [f"{GPTLAUNCH} run --on login {JOB} --sbatch=--hold"],
        "with ssh as it comes": by_hand(laptop, "ssh"),
        "with a shared connection": by_hand(laptop, sharing),
    }
    times: dict[str, list[float]] = {side: [] for side in sides}
    for number in range(ROUNDS + 1):
        for side, commands in sides.items():
            Path("train.py").write_text(f"print({number}, {side!r})\n")
            times[side].append(seconds(laptop, *commands))
    medians = {side: statistics.median(taken[1:]) for side, taken in times.items()}
    ours = medians.pop("ours")
    print(f"{files:,} files: {ours:.2f} s")
    for side, theirs in medians.items():
        print(f"  rsync and ssh sbatch, {side}: {theirs:.2f} s. Ours takes {ours / theirs:.2f} times as long.")


def main() -> None:
    with contextlib.ExitStack() as stack:
        own = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["XDG_STATE_HOME"] = str(own / "state")
        laptop = Laptop(stack, own=[own])
        # rsync cannot pass over a greeting.
        config = laptop.home / ".config/fish/config.fish"
        config.write_text(config.read_text().partition("\n")[2])
        laptop.shape_link(delay=ROUND_TRIP_S / 2)
        for files in (100, 3000):
            (own / f"project-{files}").mkdir()
            with contextlib.chdir(own / f"project-{files}"):
                measure(laptop, files)
        print("The target is 1.5.")


if __name__ == "__main__":
    main()
