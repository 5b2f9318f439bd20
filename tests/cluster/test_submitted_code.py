"""A project that is edited while its job waits in Slurm's queue, and again before the job is requeued."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from launcher.store.run.folder import RunFolder
from tests.support.commands import wait_until
from tests.support.projects import commit_all, write
from tests.support.scripts import REPORT

pytestmark = pytest.mark.full
RUN = RunFolder("run")
MAIN = f"""{REPORT}
import hydra, yaml
from mine import model

@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(config):
    from mine import late
    with open("seen.txt", "a") as seen:
        print(model.WORD, late.WORD, config.word, config.size.word, yaml.safe_load(open(config.file)), file=seen)
    if "GPTLAUNCH_RESUME" in os.environ:
        return report(step=2, loss=1)
    received = []
    signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
    report(step=1, loss=2)
    while not received:
        time.sleep(0.05)
    report(step=1, checkpoint="seen.txt")
    sys.exit(128 + received[0])

main()
"""


def edit(word):
    files = dict.fromkeys(("src/mine/model.py", "src/mine/late.py"), f"WORD = {word!r}")
    files["src/mine/conf/config.yaml"] = f"defaults: [size: small, _self_]\nword: {word}\nfile: none"
    write(files | {"src/mine/conf/size/small.yaml": f"word: {word}", "sft.yaml": word}, "project")


def installed_as_editable():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    own = Path(sysconfig.get_path("purelib", vars={"base": str(Path("venv").absolute())}))
    (own / "ours.pth").write_text(sysconfig.get_path("purelib"))
    # With a mapping of its own, setuptools installs an import hook, and no plain path.
    setup = "[project]\nname = 'mine'\nversion = '1'\n[tool.setuptools]\npackage-dir = {mine = 'src/mine', b = 'b'}"
    write({"pyproject.toml": f"{setup}\npackages = ['mine', 'b']", "b/__init__.py": ""}, "project")
    installing = "-m pip install --quiet --no-build-isolation --no-index --editable project"
    subprocess.run(["venv/bin/python", *installing.split()], check=True)
    assert list(own.glob("__editable__*finder.py"))
    return "--python venv/bin/python --script mine.train"


@pytest.mark.parametrize("is_editable", [False, True])
def test_the_job_runs_what_was_submitted(slurm, is_editable):
    edit("committed")
    write({"src/mine/__init__.py": "", "src/mine/conf/__init__.py": "", "src/mine/train.py": MAIN}, "project")
    commit_all("project")
    edit("submitted")
    script = f"--script project/src/mine/train.py --env PYTHONPATH={Path('project/src').absolute()}"
    if is_editable:
        script = installed_as_editable()
    job = (
        "run --json --out run --workdir project --backend fsdp --device cpu --partition main --time 10 --sbatch=--hold"
    )
    submitted = slurm.real(job, script, "-- file=sft.yaml")
    assert submitted.code == 0, submitted.err
    number = submitted.json["slurm_job"]
    edit("queued")
    slurm.ask("scontrol release", number)
    wait_until(lambda: RUN.read_metrics() or RUN.read_status()["error"])
    edit("running")
    Path("project/src/mine/conf/size/small.yaml").unlink()
    slurm.ask("scancel --batch --signal=USR1", number)
    wait_until(lambda: RUN.read_status()["state"] in ("completed", "failed"))
    wait_until(slurm.is_empty)
    assert RUN.read_status()["state"] == "completed", RUN.read_status()["error"]
    assert Path("project/seen.txt").read_text().split() == ["submitted"] * 10
