"""What 0.2.0 stored beside its `run`: runs that were stopped half way, with their `launch.sh`, and a comparison."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.store.run.folder import RunFolder
from tests.support.commands import ROOT, call, dry_run, real, refusal
from tests.support.runs import contents, curve, steps_in
from tests.support.training import losses

JOB = "-l 1 -h 8 -e 1 -q 8 --lr 0.01 --precision fp32 --device cpu --backend fsdp -s 6"


@pytest.fixture(autouse=True)
def _stored(_own_folder):
    """As if gptlaunch had been upgraded where it was, and the files had stayed where they were."""
    shutil.copytree(Path(__file__).with_name("0.2.0"), ".", dirs_exist_ok=True)
    script = Path("stopped/launch.sh")
    places = {"/tmp/released/gptlaunch/.venv": sys.prefix, "/tmp/released/gptlaunch": str(ROOT)}
    for then, now in places.items():
        script.write_text(script.read_text().replace(then, now))
    # `out` stays, since the checkpoints' manifests hold it under a checksum.
    job = Path("stopped/job.json")
    for name in ("squares", "saved"):
        job.write_text(job.read_text().replace(f"/tmp/released/{name}", os.path.abspath(name)))


def uninterrupted(train):
    return losses(train(JOB, "--data squares --split 8,2,0"))


def test_its_launch_sh_continues_a_stopped_run(train):
    before = curve("stopped")
    subprocess.run(["bash", "stopped/launch.sh"], check=True, capture_output=True, timeout=600)
    assert curve("stopped")[:3] == before
    assert losses(RunFolder("stopped")) == pytest.approx(uninterrupted(train), abs=1e-5)
    assert steps_in("saved") == [3, 6]


def test_its_stopped_run_keeps_its_checkpoint_folder_from_other_runs(train):
    assert "another run's checkpoints" in refusal("--checkpoint-dir saved")
    os.rename("saved", "archive")
    assert "had saved step 3" in refusal("--resume auto --out stopped")
    os.rename("archive", "saved")
    assert losses(train("--resume auto --out stopped")) == pytest.approx(uninterrupted(train), abs=1e-5)


def test_its_run_knows_its_checkpoints_although_it_was_moved_and_queued_again(train):
    job = Path("stopped/job.json")
    job.write_text(job.read_text().replace("/tmp/released/stopped", os.path.abspath("stopped")))
    assert len(losses(train("--resume auto --out stopped"))) == 6


@pytest.mark.wide
def test_its_comparison_is_reported_and_continued():
    assert [run["state"] for run in call("report comparison --json").json["runs"]] == ["completed", "interrupted"]
    finished = contents("comparison/zero-0")
    result = real("compare --json", JOB, "--data synthetic --save --vary zero=0,3 --out comparison")
    assert "continuing after step 3" in result.err
    assert [row["state"] for row in result.json["variants"]] == ["completed", "completed"]
    assert result.json["variants"][1]["loss_difference"] < 1e-5
    assert contents("comparison/zero-0").items() >= finished.items()


def test_its_mislabelled_weights_are_read_rightly_on_their_own_layout_and_refused_elsewhere(train):
    then = losses(RunFolder("round-robin"))
    assert "only its own layout" in refusal("--resume round-robin --zero 3")
    assert "only its own layout" in refusal("--init-from round-robin")
    assert "only its own layout" in refusal("round-robin --out model", command="export")
    assert losses(train("--resume round-robin --save-every 3")) == pytest.approx(then, abs=1e-5)
    elsewhere = train("--resume round-robin/checkpoints/step-3 --backend fsdp --out next")
    assert losses(elsewhere) == pytest.approx(then, abs=1e-5)
    assert dry_run("--init-from round-robin")["job"]["hidden"] == 8
