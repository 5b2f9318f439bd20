"""What each release stored still opens. The folders beside this file are its own output: never make them again.

Each holds token files, and a run of 4 steps on them without its last checkpoint and its logs.
"""

import shutil
from pathlib import Path

import pytest

from launcher.store.run.folder import RunFolder
from tests.support.commands import call, dry_run
from tests.support.training import losses


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)
def _stored(request, _own_folder):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("options", ["", "--backend fsdp --zero 3"])
def test_its_run_resumes_with_the_same_samples_and_dropout_masks(train, options):
    then = RunFolder("run").read_metrics()
    now = train("--resume run --data squares", options)
    assert losses(now) == pytest.approx([record["loss"] for record in then], abs=1e-5)
    assert now.last_metrics()["val_loss"] == pytest.approx(then[-1]["val_loss"], abs=1e-5)
    assert now.last_metrics()["step_time_s"] != then[-1]["step_time_s"]


def test_its_job_keeps_every_setting():
    saved, job = RunFolder("run").read_job().document, dry_run("--job run/job.json --data squares")["job"]
    changed = {name for name in saved.keys() & job.keys() if saved[name] != job[name]}
    assert changed <= {"data", "out", "port", "save_every"}
    assert saved.keys() - job.keys() <= {"format", "derived", "inputs", "estimate"}


def test_its_run_is_shown_reported_and_exported():
    assert call("status run --json").json["last"]["step"] == 4
    assert call("report run --json").json["runs"][0]["loss"] == losses(RunFolder("run"))[-1]
    assert call("export run --out model --json").json["step"] == 2
