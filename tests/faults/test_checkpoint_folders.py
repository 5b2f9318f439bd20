"""Whose a checkpoint folder is, and what a run does when its checkpoints are not where it left them."""

import os
import shutil
from pathlib import Path

import pytest

from launcher.store.checkpoints.reader import STEP_TRACKER
from launcher.store.run.folder import RunFolder
from tests.support.commands import call, dry_run, refusal
from tests.support.faults import fault
from tests.support.runs import QUICK, contents, curve, recorded, steps_in
from tests.support.training import losses

JOB = f"{QUICK} --schedule constant --warmup-steps 0 --save-every 2"
MEGATRONS_WAY = "-o '--save shared --load shared'"


@pytest.fixture
def first(train):
    return train(JOB, "-s 4 --checkpoint-dir shared --out first")


def test_of_two_runs_staged_with_one_folder_only_the_first_to_save_has_it(train):
    for seed, name in enumerate(["one", "two"]):
        dry_run(JOB, "-s 4 --keep 1 --checkpoint-dir shared --seed", seed, "--out", name)
    train("--resume auto --out one")
    before = contents("shared")
    assert "holds another run's checkpoints" in refusal("--resume auto --out two -s 8")
    assert train.by_hand("two") == [1]
    assert "holds no checkpoint" in refusal("two --out model", command="export")
    assert call("status two --json").json["checkpoint"] is None
    assert contents("shared") == before


def test_a_folder_that_a_live_run_is_about_to_use_is_refused_and_free_once_that_ends_unsaved(train):
    assert train.command(JOB, "-s 4 --checkpoint-dir shared --out one", before=fault("kill()")).code == 1
    with RunFolder("one").lock():
        RunFolder("one").update_status(state="running")
        assert "is saving into" in refusal(JOB, "--checkpoint-dir shared")
    train(JOB, "-s 2 --checkpoint-dir shared --out two")
    assert "holds another run's checkpoints" in refusal("--resume auto --out one")


def test_folders_that_are_part_of_a_run_or_hold_another_tools_steps_are_refused(train):
    train(QUICK, "-s 1 --no-save --out one")
    assert "part of another run's folder" in refusal(JOB, "--checkpoint-dir one/checkpoints")
    Path("theirs/step-100").mkdir(parents=True)
    assert "that no run of ours wrote" in refusal(JOB, "--checkpoint-dir theirs")
    Path("megatron/iter_0000100").mkdir(parents=True)
    assert "Megatron's own checkpoints" in refusal(JOB, "-o '--save megatron --load megatron'")


def test_a_moved_run_keeps_its_folder_and_a_copy_branches_off(train, first):
    shutil.copytree("first", "copy")
    assert "a copy of the other" in refusal("--resume auto --out copy -s 6")
    os.rename("first", "moved")
    train("--resume moved -s 6")
    before = contents("shared")
    assert "Branch off with --resume" in refusal("--resume auto --out copy -s 8")
    train("--resume copy -s 6 --out branch")
    assert curve("branch") == curve("moved")
    assert contents("shared") == before


def test_a_moved_run_still_prunes_its_older_checkpoints(train, first):
    os.rename("first", "moved")
    train("--resume moved -s 6 --keep 1")
    assert steps_in("shared") == [6]


@pytest.mark.parametrize("is_from_before_0_3", [False, True])
def test_a_copy_whose_original_has_moved_spares_the_steps_that_they_share(train, first, is_from_before_0_3):
    if is_from_before_0_3:
        os.remove("shared/.owner.json")
    shutil.copytree("first", "copy")
    os.rename("first", "moved")
    result = train.command("--resume copy -s 6 --keep 1")
    assert result.code == 0, result.err
    assert "may be a copy" in result.err
    train("--resume copy -s 8")
    assert steps_in("shared") == [2, 4, 8]
    assert "Branch off with --resume" in refusal("--resume auto --out moved -s 8")
    train("--resume moved -s 8 --out branch")
    assert losses(RunFolder("branch")) == losses(RunFolder("copy"))


def test_a_run_moves_to_another_disk_though_its_status_missed_its_last_save(train, first):
    first.update_status(saved_step=2)
    shutil.copytree("first", "moved")
    shutil.rmtree("first")
    train("--resume moved -s 6 --keep 1")
    assert steps_in("shared") == [2, 4, 6]
    assert [record["step"] for record in recorded("moved")] == [1, 2, 3, 4, 5, 6]
    train(JOB, "-s 8 --keep 1 --out next", MEGATRONS_WAY)
    assert steps_in("shared") == [8]


def test_a_job_with_no_step_left_to_make_is_not_said_to_have_lost_its_metrics(train, first):
    result = train.command(JOB, "-s 4 --out second", MEGATRONS_WAY)
    assert result.code == 0, result.err
    assert "could not be written" not in result.err


def test_a_copy_does_not_take_steps_that_it_lost_for_those_that_its_original_saved_later(train):
    crash = fault("while_validating(kill, 1)")
    options = "-s 4 --save-every 4 --eval-every 3 --log-every 1 --checkpoint-dir shared --out first"
    assert train.command(JOB, options, before=crash).code == 1
    shutil.copytree("first", "copy")
    train("--resume auto --out first -s 2 --lr 1e-2")
    os.rename("first", "moved")
    assert "a copy of the other" in refusal("--resume auto --out copy")


@pytest.mark.parametrize("folder", ["run/checkpoints", "outside"])
def test_a_run_whose_checkpoints_were_archived_does_not_start_again(train, folder):
    train(JOB, "-s 4 --out run", ["--checkpoint-dir", folder] if folder == "outside" else [])
    before = recorded("run")
    os.rename(folder, "archive")
    for options in ("--resume auto --out run", "--resume run -s 6"):
        assert "had saved step 4" in refusal(options, command="run")
    assert recorded("run") == before
    train("--resume archive -s 6 --out next")
    assert steps_in("next/checkpoints") == [6]


def test_a_restart_does_not_start_from_nothing_when_the_checkpoints_have_gone(train):
    lose_and_crash = """
from launcher.worker.engines.base import Engine

def lose(_, step):
    if step == 3 and os.environ["RESTART"] == "0":
        os.rename(own_run().path / "checkpoints", own_run().path / "archive")
        kill()

finish_each_save()
ahead_of(Engine, "set_learning_rate", lose)
"""
    result = train.command(JOB, "-s 4 --max-restarts 2 --out run", before=fault(lose_and_crash))
    assert result.code == 1
    assert "had saved step 2" in result.err
    assert [record["step"] for record in recorded("run")] == [1, 2]


def test_a_run_whose_newest_checkpoint_was_removed_says_that_it_goes_back(train):
    train(JOB, "-s 4 --out run")
    shutil.rmtree("run/checkpoints/step-4")
    assert "It goes back to step 2" in " ".join(dry_run("--resume run")["warnings"])


def test_pruning_leaves_alone_what_a_link_leads_to(train):
    train(JOB, "-s 2 --out run")
    os.rename("run/checkpoints/step-2", "step-2")
    os.symlink(os.path.abspath("step-2"), "run/checkpoints/step-2")
    before = contents("step-2")
    train("--resume run -s 4 --keep 1")
    assert steps_in("run/checkpoints") == [4]
    assert contents("step-2") == before


def test_megatrons_way_takes_a_folder_over_and_the_earlier_run_keeps_out(train, first):
    second = train(JOB, "-s 6", MEGATRONS_WAY)
    assert [record["step"] for record in second.read_metrics()] == [5, 6]
    assert "holds another run's checkpoints" in refusal("--resume first -s 8")


def test_megatrons_way_goes_back_a_step_from_a_damaged_checkpoint(train, first):
    os.truncate("shared/step-4/rank-0-0.safetensors", 100)
    result = train.command(JOB, "-s 4 --out second", MEGATRONS_WAY)
    assert result.code == 0, result.err
    assert "is damaged" in result.err
    assert curve("second") == curve("first")[2:]
    assert steps_in("shared") == [2, 4]


def test_megatrons_way_goes_back_to_the_step_in_the_tracker_file_and_keeps_the_later_one(train, first):
    Path("shared", STEP_TRACKER).write_text("2\n")
    train(JOB, "-s 6 --out second", MEGATRONS_WAY)
    assert [record["step"] for record in recorded("second")] == [3, 4, 5, 6]
    assert Path("shared/replaced-step-4.1/manifest.json").exists()
    assert Path("shared", STEP_TRACKER).read_text() == "6\n"


def test_jobs_that_wait_one_behind_another_each_go_on_where_the_last_ended(train):
    for steps, name in ((2, "one"), (4, "two")):
        dry_run(JOB, MEGATRONS_WAY, "-s", steps, "--out", name)
    train("--resume auto --out one")
    train("--resume auto --out two")
    assert [record["step"] for record in recorded("two")] == [3, 4]
