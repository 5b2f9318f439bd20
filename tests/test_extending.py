"""What docs/extending.md and docs/architecture.md say of the code."""

import re
import shutil
import sys
import types
from pathlib import Path

import pytest

from launcher.job.options import OPTIONS
from launcher.job.spec import Job
from launcher.job.values import choice
from launcher.models import FAMILIES
from launcher.models.gpt2 import Gpt2
from launcher.smoke.miniature import miniature_settings
from tests.support.commands import ROOT, TINY, call, real, refusal


def test_the_pages_launcher_runs_a_job_with_only_the_two_steps_that_it_names(monkeypatch):
    option = OPTIONS["launcher"]
    monkeypatch.setitem(OPTIONS, "launcher", option._replace(kind=choice(*option.kind.choices, "loopback")))
    module = types.ModuleType("launcher.schedulers.loopback")
    exec(re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/extending.md").read_text())[1], vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)

    Path("train.py").write_text(
        "import os\nopen(f\"node-{os.environ['GROUP_RANK']}\", 'w').write(os.environ['MY_KEY'])"
    )
    result = call(
        "run --launcher loopback -n 2 --device cpu --backend fsdp --script train.py --env MY_KEY=s3cr3t-v4lue"
    )
    assert result.code == 0, result.err
    assert "through loopback" in result.out
    assert [Path(f"node-{node}").read_text() for node in range(2)] == ["s3cr3t-v4lue"] * 2


@pytest.mark.wide
def test_a_queue_is_one_module_and_a_template():
    package = Path(shutil.copytree(ROOT / "launcher", "site/launcher"))
    for name in ("templates", "presets"):
        shutil.copytree(ROOT / name, package / name)
    shutil.copy(ROOT / "tests/support/background_queue.py", package / "schedulers/background.py")
    ending = re.search(r"(?s)```text\n(export GPTLAUNCH_BATCH.*?)```", (ROOT / "docs/extending.md").read_text())[1]
    template = "#!/bin/bash\n" + ending.replace("pbs", "background")
    (package / "templates/job.background.j2").write_text(template)
    env = {"PYTHONPATH": str(package.parent.absolute())}
    job = f"run --launcher background --device cpu --backend fsdp {TINY} -s 2 --wait"

    result = real(job, "--out run", env=env)
    assert result.code == 0, result.err
    assert "Submitted as Background job" in result.out
    assert "Done: loss" in result.out and "since step" not in result.out
    assert real("status run --json", env=env).json["state"] == "completed"
    assert Path("run/job.background").exists()
    assert "a command of --setup failed" in real(job, "--setup false", env=env).err
    assert "cannot run an --image" in real(job, "--image site/torch:1", env=env).err
    Path("mine").mkdir()
    Path("mine/job.background.j2").write_text(f"{template}if then\n")
    assert "bash rejects it" in real(job, "--templates mine --dry-run", env=env).err


@pytest.mark.parametrize("page", ["architecture.md", "extending.md"])
def test_every_path_that_a_page_names_is_there(page):
    paths = re.findall(r"`([\w/]+/(?:[\w.]+)?)`", (ROOT / "docs" / page).read_text())
    assert len(paths) > 10
    named = [path for path in paths if "NAME" not in path]
    assert [path for path in named if not ((ROOT / path).exists() or (ROOT / "launcher" / path).exists())] == []


class Other(Gpt2):
    family = "other"
    title = "Other"
    options = ("layers", "hidden", "heads", "vocab")

    def __init__(self, *shape):
        super().__init__(*shape, max_positions=2**20)


def test_a_second_family_stays_itself_in_a_miniature_and_is_told_from_the_first(monkeypatch):
    monkeypatch.setitem(FAMILIES, "other", Other)
    monkeypatch.setitem(OPTIONS, "arch", OPTIONS["arch"]._replace(kind=choice(*FAMILIES)))
    assert miniature_settings(Job(arch="other"), 0)["arch"] == "other"
    Path("job.toml").write_text('arch = "other"')
    assert "--max-positions 2048 can be set only with" in refusal("--job job.toml --max-positions 2048")
    trained = ROOT / "tests/released/0.1.0/run/checkpoints/step-2"
    assert "--arch is other, but the weights" in refusal("--job job.toml --init-from", trained)
