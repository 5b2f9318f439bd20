"""Times the copy of a project beside `cp -r`, and what the copy adds to a small project's launch."""

import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from launcher.job.spec import Job
from launcher.store.code.copying import copy_project
from launcher.store.code.packages import note_packages

ROUNDS = 9
SUFFIXES = (".py", ".py", ".py", ".yaml", ".json", ".md")


def write_project(root: Path, files: int, *, has_git: bool) -> None:
    draw = random.Random(0)
    for number in range(files):
        path = (
            root / "tree" / f"package{number // 250}" / f"part{number // 25}" / f"file{number}{draw.choice(SUFFIXES)}"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(draw.randbytes(min(10**5, round(draw.lognormvariate(7.5, 1)))).hex())
    (root / "tree/train.py").write_text("")
    if has_git:
        identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com", "-c", "gc.auto=0"]
        # Git reads a file again for as long as it is no older than the index.
        time.sleep(1)
        for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "All"]):
            subprocess.run(["git", *identity, *words], cwd=root, check=True)
    (root / "tree/train.py").write_text("edited = True")


def seconds_into(out: Path, copy: Callable[[], object]) -> float:
    out.mkdir()
    began = time.perf_counter()
    copy()
    return time.perf_counter() - began


def measure(folder: Path, files: int, *, has_git: bool) -> tuple[float, float]:
    """Return the median seconds of our copy and of `cp -r`, which is spared the `.git` folder."""
    root = folder / "project"
    write_project(root, files, has_git=has_git)
    ours, peers = [], []
    for number in range(ROUNDS):
        run, plain = folder / f"run{number}", folder / f"plain{number}"
        job = Job(script=str(root / "tree/train.py"), workdir=str(root), out=str(run))
        ours.append(seconds_into(run, lambda job=job: (copy_project(job, ()), note_packages(Path(job.out)))))
        peers.append(seconds_into(plain, lambda to=plain: subprocess.run(["cp", "-r", root / "tree", to], check=True)))
    return statistics.median(ours), statistics.median(peers)


def main() -> None:
    for files, has_git in ((5000, True), (5000, False), (30, True)):
        folder = Path(tempfile.mkdtemp())
        try:
            ours, peer = measure(folder, files, has_git=has_git)
        finally:
            shutil.rmtree(folder)
        target = "1.5 times" if files > 100 else "0.1 s"
        project = f"{files:,} files {'with' if has_git else 'without'} git"
        print(f"{project}: {ours:.3f} s, {ours / peer:.2f} times cp -r (target: {target})")


if __name__ == "__main__":
    main()
