"""A script that is resumed trains as if it had never been stopped, and with what the user has changed since."""

import subprocess
from pathlib import Path

import pytest

from tests.scripts.test_trainers import own_trainer
from tests.support.commands import call, refusal
from tests.support.runs import contents
from tests.support.scripts import (
    EVERY_KIND,
    EXAMPLES,
    LIGHTNING,
    LOOP,
    SIGNAL_ITSELF,
    TRAINER,
    ZERO,
    at_optimizer_step,
    done,
    failed,
    knobs,
    losses,
    newest,
    once,
    stopped,
)

full = pytest.mark.full
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch"}


def case(kind, stops, name, marks=full, **values):
    return pytest.param(kind, values, stops, id=name, marks=marks)


def curves(run):
    return [losses(run, name) for name in ("loss", "lr", "val_loss")]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("kind", "values", "stops"),
    [
        case(TRAINER, [7, 10], "trainer in a stream's second pass and at its end", (), stream=10),
        case(LIGHTNING, [3, 5, 7], "lightning", (), rows=10),
        case(f"{TRAINER} -g 2", [3, 5, 7, 10], "trainer on two ranks", arguments=BY_EPOCH),
        case(f"{TRAINER} -g 2 --accum 2", [2, 3, 4, 7], "trainer in a stream on two ranks", stream=20),
        case(TRAINER, [5, 7], "trainer in a stream that it evaluates", stream=10, arguments=BY_EPOCH),
        case(f"{TRAINER} --eval-every 3", [3, 4, 12], "trainer at its evaluations"),
        case(f"{TRAINER} --schedule cosine --warmup-steps 3", [2, 6], "trainer with a schedule"),
        case(f"{ZERO} -g 2 --eval-every 4", [4, 7], "zero"),
        case(f"{LIGHTNING} -g 2", [3, 5, 7, 12], "lightning on two ranks"),
        case(LIGHTNING, [2, 3, 7], "lightning accumulating", rows=10, arguments={"accumulate_grad_batches": 2}),
        case(LIGHTNING, [3, 4, 12], "lightning validating often", arguments={"val_check_interval": 3}),
        case(LIGHTNING, [3, 7], "lightning with workers", rows=10, loader={"num_workers": 1}),
        case(LIGHTNING, [3, 5, 7], "lightning persisting", rows=10, loader={"num_workers": 1, "persistent_workers": 1}),
        case(LIGHTNING, [3, 5, 7], "lightning with a generator", rows=10, loader={"generator": True}),
        case(LIGHTNING, [3, 5, 7], "lightning in a stream", stream=10),
        case(LIGHTNING, [3, 4, 6], "lightning on a plateau", rows=6, plateau="val_loss"),
        case(LIGHTNING, [3, 6], "lightning by its means", rows=6, plateau="mean_loss", saver={"monitor": "mean_loss"}),
        case(LIGHTNING, [3, 5, 7], "lightning reloading", rows=10, arguments={"reload_dataloaders_every_n_epochs": 1}),
    ],
)
def test_a_stopped_run_has_the_losses_of_an_unbroken_one(train, kind, values, stops):
    knobs(**values)
    done(train.command(kind, "--out whole"))
    for step in stops:
        stopped(train.command(kind, "--out run --resume auto", before=once(stop_at=step)))
        assert newest("run").step == step
    done(train.command("--resume run"))
    assert curves("run") == curves("whole")


@full
@pytest.mark.parametrize("kill_at", [4, 6, 7, 11])
@pytest.mark.parametrize(
    "values",
    [
        {},
        {"saver": {"every_n_train_steps": 1}},
        {"saver": {"monitor": "val_loss", "save_last": True}, "arguments": {"val_check_interval": 2}},
        {"plateau": "val_loss"},
    ],
    ids=["epochs", "steps", "validations", "plateau"],
)
def test_lightning_goes_on_exactly_from_the_checkpoints_of_its_own_callback(train, values, kill_at):
    knobs(rows=10, **values)
    done(train.command(LIGHTNING, "--out whole"))
    done(train.command(LIGHTNING, "--out run --max-restarts 1", before=once(kill_at=kill_at)))
    assert curves("run") == curves("whole")


@pytest.mark.wide
@pytest.mark.parametrize(
    ("kind", "values", "ranks"),
    [
        pytest.param(TRAINER, {}, (2, 1), id="trainer on fewer"),
        pytest.param(LIGHTNING, {}, (2, 1), id="lightning on fewer", marks=full),
        pytest.param(TRAINER, {}, (1, 2), id="trainer on more", marks=full),
        pytest.param(f"{TRAINER} --accum 2", {"rows": 40}, (2, 1), id="trainer accumulating", marks=full),
        pytest.param(f"{TRAINER} --global-batch 4", {}, (2, 1), id="trainer with a global batch", marks=full),
        pytest.param(TRAINER, {"stream": 20}, (2, 1), id="trainer in a stream", marks=full),
        pytest.param(f"{ZERO} --zero 0", {}, (2, 1), id="deepspeed without zero", marks=full),
        pytest.param(LIGHTNING, {"rows": 24}, (1, 2), id="lightning on more", marks=full),
        pytest.param(LIGHTNING, {"rows": 24, "loader": {"num_workers": 1}}, (1, 2), id="with workers", marks=full),
        pytest.param(LOOP, {}, (2, 1), id="loop", marks=full),
    ],
)
def test_other_ranks_keep_the_global_batch_and_the_place_in_the_data(train, kind, values, ranks):
    knobs(dropout=0, **values)
    done(train.command(kind, f"-g {ranks[0]} --out whole"))
    stopped(train.command(kind, f"-g {ranks[0]} --out run", before=once(stop_at=3)))
    batch = call("status run --json").json["settings"]["global_batch"]
    stopped(train.command(f"--resume run -g {ranks[1]}", before=once(stop_at=7)))
    done(train.command("--resume run"))
    assert losses("run") == pytest.approx(losses("whole"), abs=1e-5)
    assert call("status run --json").json["settings"]["global_batch"] == batch


@full
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "length", [{"max_steps": 12}, {"max_steps": -1, "num_train_epochs": 2}], ids=["steps", "epochs"]
)
def test_a_new_global_batch_takes_effect_and_no_sample_is_repeated(train, length, ranks):
    knobs(rows=24 * ranks, notes_samples=True, arguments=length)
    stopped(train.command(TRAINER, f"-g {ranks} --out run", before=once(stop_at=4)))
    stopped(train.command(f"--resume run --global-batch {4 * ranks}", before=once(stop_at=6)))
    done(train.command("--resume run"))
    samples = Path("run/samples").read_text().split()
    assert call("status run --json").json["settings"]["global_batch"] == 4 * ranks
    assert len(set(samples[: 24 * ranks])) == 24 * ranks
    assert len(samples) == ranks * (40 if "num_train_epochs" not in length else 48)
    assert len(set(samples[24 * ranks :])) == len(samples) - 24 * ranks


@full
def test_a_smaller_micro_batch_keeps_the_global_batch(train):
    knobs(dropout=0)
    done(train.command(TRAINER, "--out whole"))
    stopped(train.command(TRAINER, "--out run", before=once(stop_at=3)))
    assert "2 samples (batch 1, accum 2)" in done(train.command("--resume run --batch 1")).out
    assert losses("run") == pytest.approx(losses("whole"), abs=1e-5)


@pytest.mark.wide
def test_what_cannot_go_on_is_refused_before_the_launch(train):
    stopped(train.command(ZERO, "-g 2 --out run", before=once(stop_at=2)))
    before = contents(Path("run"))
    assert "3 cannot share its global batch" in (said := refusal("--resume run -g 3")) and "Use --gpus 2" in said
    assert "ZeRO 3 cannot load" in refusal("--resume run --zero 3", command="run")
    assert "DDP cannot load" in refusal("--resume run --backend fsdp", command="run")
    assert contents(Path("run")) == before


@full
def test_ranks_that_cannot_share_the_global_batch_are_refused(train):
    stopped(train.command(TRAINER, "--out run", before=once(stop_at=2)))
    assert "3 cannot share its global batch of 2" in refusal("--resume run -g 3")


@full
def test_a_loop_that_lets_its_global_batch_change_with_the_ranks_fails(train):
    knobs(batch=2)
    stopped(train.command(LOOP, "-g 2 --out run", before=once(stop_at=2)))
    assert "accept the change with --global-batch 2" in failed(train.command("--resume run -g 1"))
    assert list(losses("run")) == [1, 2]
    done(train.command("--resume run -g 1 --global-batch 2"))


@pytest.mark.wide
def test_a_resume_that_fails_before_its_first_step_changes_nothing(train):
    stopped(train.command(LIGHTNING, "--out run", before=once(stop_at=2)))
    lasting = ("job.json", ".offered.json", "launch.sh", "fsdp.json", "script-notes.json", "metrics.jsonl")
    before = {name: Path("run", name).read_bytes() for name in lasting}
    said = failed(train.command("--resume run --lr 0.5"))
    assert "--lr is 0.5, and it runs with 0.01" in said and "keeps its earlier settings" in said
    assert {name: Path("run", name).read_bytes() for name in lasting} == before
    done(train.command("--resume run"))


@pytest.mark.wide
@pytest.mark.parametrize(
    "kind",
    [
        TRAINER,
        pytest.param(f"{ZERO} -g 2", marks=full),
        pytest.param(f"-d {EXAMPLES}/ds_auto.json --script-args hf --script {EXAMPLES}/hf_trainer.py", marks=full),
    ],
    ids=["ddp", "zero", "its own optimizer"],
)
def test_a_new_rate_schedule_and_interval_take_effect(train, kind):
    changes = "--lr 1e-3 --steps 8 --warmup-steps 5 --schedule linear --weight-decay 0.5 --save-every 3"
    done(train.command(kind, changes, "--out whole"))
    done(train.command(kind, "--save-every 100 --steps 2 --out run"))
    done(train.command("--resume run", changes))
    assert list(losses("run", "lr").values())[2:] == pytest.approx(list(losses("whole", "lr").values())[2:])
    assert newest("run").facts["hyperparameters"] == newest("whole").facts["hyperparameters"]
    assert Path("run/model/checkpoint-6").exists()
    assert call("status run --json").json["settings"]["lr"] == 1e-3


@full
def test_a_rate_and_a_schedule_that_are_edited_in_the_scripts_own_file_take_effect(train):
    stopped(train.command(LIGHTNING, "--out run", before=once(stop_at=4)))
    knobs(lr=0.002, period=15)
    done(train.command(LIGHTNING, "--out whole"))
    done(train.command("--resume run"))
    assert list(losses("run", "lr").values())[4:] == pytest.approx(list(losses("whole", "lr").values())[4:])
    assert call("status run --json").json["settings"]["lr"] == 0.002


@full
@pytest.mark.parametrize(
    ("kind", "seconds"),
    [
        pytest.param(f"{TRAINER} --eval-every 10 -g 2", 0.5, id="trainer"),
        pytest.param(f"{LIGHTNING} -g 1", 0.5, id="lightning", marks=full),
        pytest.param(f"{LIGHTNING} -g 2", 0.5, id="lightning on two ranks", marks=full),
        pytest.param(f"{ZERO} --eval-every 10 -g 2 --zero 3", 0.5, id="zero 3", marks=full),
        pytest.param(f"{TRAINER} --eval-every 10", 200, id="trainer in one long batch", marks=full),
        pytest.param(f"{TRAINER} --eval-every 10 -g 2", 200, id="two ranks in one long batch", marks=full),
        pytest.param(LIGHTNING, 200, id="lightning in one long batch", marks=full),
    ],
)
def test_a_stop_cuts_an_evaluation_short_and_the_resumed_run_makes_it(train, kind, seconds):
    values = {"rows": 20 * (2 if "-g 2" in kind else 1), "eval_rows": 20 * (2 if "-g 2" in kind else 1)}
    knobs(**values)
    done(train.command(kind, "--out whole"))
    knobs(**values, slow_evaluation=seconds)
    assert "had not finished" not in stopped(train.command(kind, "--out run --grace 8s")).err
    assert newest("run").step == 10 and not losses("run", "val_loss")
    Path("run/resumed").touch()
    done(train.command("--resume run"))
    assert curves("run") == curves("whole")


@EVERY_KIND
def test_a_completed_run_says_so_and_is_not_launched_again(train, kind):
    knobs(steps=3)
    done(train.command(kind, "--out run"))
    before = contents(Path("run"))
    for again in ("--resume run", f"{kind} --resume auto --out run"):
        assert "is complete" in done(train.command(again)).out
    assert contents(Path("run")) == before


@full
@pytest.mark.parametrize("kind", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])
def test_more_steps_extend_a_completed_run(train, kind):
    done(train.command(kind, "--out whole"))
    knobs(steps=3)
    done(train.command(kind, "--out run"))
    knobs()
    done(train.command("--resume run --steps 12"))
    assert list(losses("run")) == list(range(1, 13))
    assert losses("run")[4] == pytest.approx(losses("whole")[4], abs=0.05)


@full
def test_lightning_keeps_its_best_checkpoint_and_its_folder_also_across_a_move(train):
    knobs(rows=6, logs=True, saver={"monitor": "val_loss", "mode": "max", "save_last": True})
    best = done(train.command(LIGHTNING, "--out whole")).out.partition("best ")[2].split()[0]
    stopped(train.command(LIGHTNING, "--out run", before=once(stop_at=7)))
    Path("run").rename("moved")
    assert f"best {best}" in done(train.command("--resume moved")).out
    whole, moved = (
        sorted(path.relative_to(run) for path in Path(run).glob("*/*/*/*.ckpt")) for run in ("whole", "moved")
    )
    assert moved == whole


@full
def test_early_stopping_keeps_its_count(train):
    body = """
        trainer = new_trainer(max_steps=9, eval_strategy="steps", eval_steps=1, learning_rate=0)
        trainer.args.metric_for_best_model = "loss"
        trainer.add_callback(t.EarlyStoppingCallback(4))
        trainer.train()
    """
    stopped(train.command("--backend fsdp --out run", own_trainer(body), before=at_optimizer_step(4, SIGNAL_ITSELF, 0)))
    done(train.command("--resume run"))
    assert max(losses("run")) == 5


@full
def test_a_completed_run_stays_so_if_its_extension_fails_at_once(train):
    knobs(steps=2)
    done(train.command(LIGHTNING, "--out run"))
    before = Path("run/status.json").read_text()
    assert "--steps is 5, and it runs with 2" in failed(train.command("--resume run --steps 5"))
    assert Path("run/status.json").read_text() == before


@full
def test_by_hand_a_completed_run_starts_again_although_the_script_finds_its_checkpoint(train):
    knobs(steps=3, finds_checkpoint=True)
    done(train.command(TRAINER, "--out run"))
    subprocess.run(["bash", "run/launch.sh"], check=True, capture_output=True)
    assert losses("run") == losses("run/earlier/1")
