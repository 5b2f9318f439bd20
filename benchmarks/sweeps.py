"""Times a sweep beside a single job: submitting 256 variants to Slurm, and running four waiting scripts at once.

It starts a Slurm of its own, as the tests do, and so needs root.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.cluster import SlurmCluster
from tests.support.commands import real

ROUNDS = 9
VARIANTS = 256
WAIT_S = 10
JOB = "--backend fsdp --device cpu --script train.py"


def seconds(run, *command: str) -> float:
    began = time.perf_counter()
    done = run(*command)
    if done.code:
        sys.exit(done.err)
    return time.perf_counter() - began


def show(title: str, pairs: list[tuple[float, float]], target: float) -> None:
    one, many = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(sweep / single for single, sweep in pairs)
    print(f"{title}: {many:.2f} s, and {one:.2f} s for one. That is {ratio:.2f} times as long (target: {target}).")


def submitting(slurm: SlurmCluster, number: int) -> tuple[float, float]:
    job = f"{JOB} --partition main --memory 1G --sbatch=--hold"
    values = ",".join(map(str, range(VARIANTS)))
    single = seconds(slurm.real, f"run {job} --out ../one-{number} -- 0")
    sweep = seconds(slurm.real, f"compare {job} --out ../many-{number} --vary a={values} -- {{a}}")
    slurm.ask("scancel --partition=main")
    return single, sweep


def waiting(number: int) -> tuple[float, float]:
    single = seconds(real, f"run {JOB} --out ../alone-{number} -- 0")
    return single, seconds(real, f"compare {JOB} --out ../four-{number} --parallel 4 --vary a=1,2,3,4 -- {{a}}")


def main() -> None:
    with contextlib.ExitStack() as stack:
        project = Path(stack.enter_context(tempfile.TemporaryDirectory()), "project")
        project.mkdir()
        stack.enter_context(contextlib.chdir(project))
        Path("train.py").write_text(f"import time\ntime.sleep({WAIT_S})\n")
        for number in range(100):
            Path(f"module_{number}.py").write_text(f"NUMBER = {number}\n")
        subprocess.run(["git", "init", "--quiet"], check=True)
        show(f"Four scripts that wait {WAIT_S} s", [*map(waiting, range(3))], 1.3)
        slurm = SlurmCluster(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        show(f"Submitting {VARIANTS} variants", [submitting(slurm, number) for number in range(ROUNDS)], 10)


if __name__ == "__main__":
    main()
