"""`launch.sh` without gptlaunch around it."""

import os
import shutil
import subprocess

import pytest

from launcher.store.run.folder import RunFolder
from tests.support.runs import QUICK, contents, curve, steps_in

JOB = f"{QUICK} --schedule constant --warmup-steps 0 --eval-steps 0"


@pytest.mark.parametrize(
    ("options", "folder", "aside"),
    [("", "run/checkpoints", "run/earlier/1/checkpoints"), ("--checkpoint-dir saved", "saved", "saved/earlier-1")],
)
def test_a_resumed_run_that_has_finished_starts_again_from_its_first_weights(train, options, folder, aside):
    train(JOB, "-s 2 --out run", options)
    train("--resume run -s 4")
    finished = curve("run")
    assert train.by_hand("run") == [0]
    assert curve("run") == curve("run/earlier/1") == finished
    assert (steps_in(folder), steps_in(aside)) == ([4], [2, 4])


def test_a_finished_branch_starts_again_from_its_parent_or_is_left_as_it_is(train):
    train(JOB, "-s 2 --out parent")
    train("--resume parent -s 4 --out run")
    finished = curve("run")
    assert train.by_hand("run") == [0]
    assert curve("run") == curve("run/earlier/1") == finished
    shutil.rmtree("parent")
    assert train.by_hand("run") == [1]
    assert "Its results are left as they are" in RunFolder("run").rank_log(0).read_text()
    assert (curve("run"), os.listdir("run/earlier")) == (finished, ["1"])


@pytest.mark.wide
def test_it_does_not_disturb_a_live_run(train):
    run = train(JOB, "-s 2 --out run")
    run.update_status(state="running")

    def all_but_the_pulse():
        control = contents(run.control) | {run.liveness.path: None}
        return run.read_status(), control, contents("run/checkpoints"), curve("run")

    with run.lock():
        before = all_but_the_pulse()
        done = subprocess.run(["bash", run.launch_script], capture_output=True, text=True, timeout=600)
        assert done.returncode != 0
        assert "Another job is writing" in done.stderr
        assert all_but_the_pulse() == before
