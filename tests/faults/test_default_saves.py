"""A job that nobody told to save still does, and those saves do not pile up."""

from pathlib import Path

import pytest

from launcher.programs import base
from tests.support.commands import dry_run
from tests.support.runs import QUICK, recorded, steps_in
from tests.support.scripts import EXAMPLES, KILL_ITSELF, at_optimizer_step

TRAINER = f"--backend fsdp --zero 0 --script {EXAMPLES}/hf_trainer.py --script-args hf -s 6"


@pytest.fixture
def _half_an_hour_passes_each_step(monkeypatch):
    monkeypatch.setattr(base, "USUAL_SAVE_EVERY", "0.000001s")


def test_the_default_is_half_an_hour_and_a_choice_outlives_a_resume():
    assert dry_run()["job"]["save_every"] == dry_run(TRAINER)["job"]["save_every"] == "1800s"
    dry_run("--save-every 0 --out run")
    assert dry_run("--resume auto --out run")["job"]["save_every"] == "0s"


@pytest.mark.usefixtures("_half_an_hour_passes_each_step")
def test_only_the_newest_two_stay_beside_those_that_ended_a_launch(train):
    train(QUICK, "-s 5 --out run", before="from tests.support.faults import finish_each_save; finish_each_save()")
    assert steps_in("run/checkpoints")[-1] == 5
    assert len(steps_in("run/checkpoints")) == 2
    train("--resume run -s 12", before="from tests.support.faults import finish_each_save; finish_each_save()")
    assert steps_in("run/checkpoints")[::2] == [5, 12]


@pytest.mark.wide
@pytest.mark.usefixtures("_half_an_hour_passes_each_step")
@pytest.mark.parametrize(
    "job", [TRAINER, f"--backend fsdp --script {EXAMPLES}/lightning_trainer.py"], ids=["trainer", "lightning"]
)
def test_a_followed_script_is_saved_too_and_comes_back_from_there(train, job):
    result = train.command(job, "--max-restarts 1 --out run", before=at_optimizer_step(5, KILL_ITSELF, rank=0))
    assert result.code == 0, result.err
    assert "Restart 1 of 1" in result.err
    assert result.out.count("timed-0") >= 4
    assert result.out.count("checkpoint-1\n") + result.out.count("lightning-1.ckpt") == 1
    assert [record["step"] for record in recorded("run")][:6] == [1, 2, 3, 4, 5, 6]
    assert len(list(Path("run/checkpoints/timed-0").iterdir())) == 2


@pytest.mark.wide
@pytest.mark.usefixtures("_half_an_hour_passes_each_step")
def test_a_trainer_that_saves_as_often_gets_no_more_saves_and_keeps_all_of_its_own(train):
    assert train.command(TRAINER, "--out run -- --save_steps 1").code == 0
    assert len(list(Path("run/model").glob("checkpoint-*"))) == 6
    assert not Path("run/checkpoints/timed-0").exists()


@pytest.mark.wide
@pytest.mark.usefixtures("_half_an_hour_passes_each_step")
def test_a_scripts_callbacks_find_their_folders_at_such_a_save(train):
    callback = """
from pathlib import Path
from transformers import PrinterCallback
PrinterCallback.on_log = lambda _, args, state, *a, **k: Path(args.output_dir, f"log-{state.global_step}").touch()
def add_own(_, args, state, *a, **k):
    Path(args.output_dir, f"checkpoint-{state.global_step}/own").touch()
PrinterCallback.on_save = add_own
"""
    result = train.command(TRAINER, "--out run", before=callback)
    assert result.code == 0, result.err
    assert len(list(Path("run/model").glob("log-*"))) == 6
    assert Path("run/checkpoints/timed-0/checkpoint-5/own").exists()
