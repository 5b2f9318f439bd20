"""A script's checkpoint counts once it is whole and finite, and none is lost before a newer one counts."""

import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from launcher.store.run.folder import RunFolder
from tests.scripts.test_trainers import own_trainer
from tests.support.commands import call, refusal
from tests.support.scripts import (
    EVERY_KIND,
    KILL_ITSELF,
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
    script,
    stopped,
)

full = pytest.mark.full
EVERY_SECOND_STEP = {TRAINER: "--save-every 2", LIGHTNING: "--save-every 2", LOOP: ""}


def killed_at(event, path_part, times=1):
    """Code for `before`. In the first attempt, a rank dies as it is about to do that to such a path."""
    return f"""
import os, signal, sys
seen = []
def hook(event, details):
    if event == {event!r} and {path_part!r} in str(details[0]) and os.environ["RESTART"] == "0":
        seen.append(1)
        if len(seen) == {times}:
            open("struck", "w").close()
            {KILL_ITSELF}
sys.addaudithook(hook)
"""


def names_in(folder):
    return sorted(os.listdir(folder))


def files_of(path):
    return [file for file in (path, *path.rglob("*")) if file.is_file()]


@pytest.mark.wide
def test_a_kill_during_a_rotation_leaves_the_newest_whole_checkpoint(train):
    knobs(steps=4, finds_checkpoint=True)
    done(train.command(TRAINER, "--out whole"))
    halfway = f"""
import os, signal, sys
def hook(event, details):
    if event == "shutil.rmtree" and str(details[0]).endswith("checkpoint-1") and not os.path.exists("struck"):
        os.remove(os.path.join(details[0], "optimizer.pt"))
        open("struck", "w").close()
        {KILL_ITSELF}
sys.addaudithook(hook)
"""
    failed(train.command(TRAINER, "--save-every 1 --keep 1 --out run", before=halfway))
    assert newest("run").step == 2
    assert [path.name for path in Path("run/model").glob("checkpoint-*")] == ["checkpoint-2"]
    done(train.command("--resume run"))
    assert losses("run") == losses("whole")
    assert [path.name for path in Path("run/model").glob("checkpoint-*")] == ["checkpoint-4"]


@pytest.mark.wide
def test_a_kill_during_the_first_save_leaves_nothing_for_the_script_to_find(train):
    knobs(steps=3, finds_checkpoint=True)
    options = "--save-every 2 --max-restarts 1 --out run"
    assert "Restart 1" in done(train.command(TRAINER, options, before=killed_at("open", "trainer_state.json"))).err
    assert list(losses("run")) == [1, 2, 3]


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        pytest.param(
            kind, damage, id=f"{name}-{damage}", marks=() if (name, damage) == ("trainer", "emptied") else full
        )
        for name, kind in (("trainer", TRAINER), ("lightning", LIGHTNING), ("loop", LOOP))
        for damage in ("emptied", "zeroed", "one bit", "one file gone")
    ],
)
def test_a_damaged_checkpoint_is_set_aside_and_the_run_goes_back(train, kind, damage):
    knobs(steps=6, rotates=False, finds_checkpoint=True)
    done(train.command(kind, "--out whole"))
    stopped(train.command(kind, EVERY_SECOND_STEP[kind], "--out run", before=once(stop_at=4)))
    path = newest("run").path
    largest = max(files_of(path), key=lambda file: file.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    for file in files_of(path) if damage in ("emptied", "zeroed") else ():
        file.write_bytes(bytes(file.stat().st_size if damage == "zeroed" else 0))
    if damage == "one bit":
        largest.write_bytes(content)
    elif damage == "one file gone":
        largest.unlink()
    is_left = path.exists()
    assert "It goes back to step 2" in done(train.command("--resume run")).err
    assert path.with_name(f"damaged-{path.name}.1").exists() == is_left
    assert losses("run") == losses("whole")


def test_a_run_with_only_damaged_checkpoints_is_refused_and_left_as_it_is(train):
    failed(train.command("--out run", script("open('saved', 'w').write('x'); report(step=1, checkpoint='saved'); 1/0")))
    Path("saved").write_text("")
    assert "has 0 bytes, and not 1" in refusal("--resume run", command="run")
    assert Path("saved").exists()


@EVERY_KIND
def test_a_run_that_diverges_fails_and_keeps_its_last_good_checkpoint(train, kind):
    knobs(nan_from=6, save_every=4, saver={"every_n_train_steps": 4})
    options = "--save-every 4 --keep 1" if kind == TRAINER else ""
    said = failed(train.command(kind, options, "--max-restarts 1 --out run"))
    assert "The loss has been nan since step 6" in said and "Restart" not in said
    status = call("status run --json").json
    assert (status["state"], status["saved_step"]) == ("failed", 4)
    assert newest("run").step == 4 and not newest("run").fault()
    assert [path for path in newest("run").path.parent.iterdir() if "diverged" not in path.name] == [newest("run").path]


@full
@EVERY_KIND
def test_a_last_step_that_is_not_finite_fails_the_run(train, kind):
    knobs(steps=3, nan_from=3)
    failed(train.command(kind, EVERY_SECOND_STEP[kind], "--out run"))
    assert newest("run").step == 2


@pytest.mark.parametrize(
    "kind",
    [LOOP, *(pytest.param(kind, marks=full) for kind in (f"{TRAINER} -g 2", f"{ZERO} -g 2", LIGHTNING))],
    ids=["loop", "trainer", "zero", "lightning"],
)
def test_a_state_that_is_not_finite_never_counts_although_its_loss_was(train, kind):
    poison = "next(iter(_[0].state.values()))['exp_avg_sq'].view(-1)[0] = torch.inf"
    options = "" if kind == LOOP else "--save-every 2"
    # ZeRO steps each of the two groups of weights by itself.
    before = at_optimizer_step(8 if "--zero 2" in kind else 4, poison, rank=int("--zero 2" in kind))
    said = failed(train.command(kind, options, "--out run", before=before))
    assert "After step 4, the weights or the optimizer's state are no longer finite" in said
    assert newest("run").step == 2 and not newest("run").fault()


@full
@pytest.mark.parametrize(
    ("values", "kill"),
    [
        ({}, killed_at("open", "step-4/step")),
        ({"overwrites": True}, killed_at("open", "last/step", times=2)),
        pytest.param({}, killed_at("os.rmdir", "step-2"), marks=full),
    ],
    ids=["removed first", "overwritten", "half removed"],
)
def test_a_loop_that_gives_up_its_checkpoint_too_early_still_has_it(train, values, kill):
    knobs(steps=6, **values)
    done(train.command(LOOP, "--out whole"))
    failed(train.command(LOOP, "--out run", before=kill))
    assert newest("run").step == 2
    assert "goes back" not in done(train.command("--resume run")).err
    assert losses("run") == losses("whole")
    assert not list(Path("run/seals").glob("spare-*"))


@full
@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a second file system")
def test_a_checkpoint_on_another_file_system_has_its_spare_there(train):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        knobs(steps=6, folder=f"{other}/saved")
        failed(train.command(LOOP, "--out run", before=killed_at("open", "step-4/step")))
        assert newest("run").step == 2
        done(train.command("--resume run"))
        assert names_in(other) == ["saved"] and names_in(f"{other}/saved") == ["step-6"]


@pytest.mark.parametrize(
    "kind",
    [LOOP, *(pytest.param(kind, marks=full) for kind in (TRAINER, LIGHTNING))],
    ids=["loop", "trainer", "lightning"],
)
def test_keep_and_keep_every_hold_for_a_script(train, kind):
    knobs(rotates=False, saver={"save_top_k": 0})
    result = done(train.command(kind, EVERY_SECOND_STEP[kind], "--keep 2 --keep-every 4 --out run"))
    assert "--keep" not in result.err
    kept = [seal.step for seal in RunFolder("run").script_checkpoints().seals() if seal.path.exists()]
    assert kept == [12, 10, 8, 4]


@full
def test_the_trainers_best_checkpoint_outlives_its_limit(train):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    knobs(arguments=best | {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 2})
    done(train.command(TRAINER, "--out followed"))
    done(train.command(TRAINER, "--out alone --no-integrations"))
    assert names_in("followed/model") == names_in("alone/model")
    assert len(names_in("followed/model")) == 4


@full
def test_weights_alone_do_not_push_out_the_checkpoint_to_go_on_from(train):
    knobs(arguments={"save_only_model": True, "save_steps": 2, "save_total_limit": 1})
    stopped(train.command(TRAINER, "--out run", before=once(stop_at=3)))
    failed(train.command("--resume run", before=once(kill_at=10)))
    assert newest("run").step == 3 and not newest("run").fault()
    assert {"checkpoint-2", "checkpoint-4"}.isdisjoint(names_in("run/model"))


@full
@pytest.mark.parametrize(("name", "goes_on_from"), [("config.json", 2), ("optimizer.pt", 0)])
def test_a_callback_may_change_a_checkpoint_unless_it_takes_what_a_resume_needs(train, name, goes_on_from):
    body = f"""
        class Trim(t.TrainerCallback):
            def on_save(self, args, state, control, **_):
                os.remove(f"{{args.output_dir}}/checkpoint-{{state.global_step}}/{name}")
        trainer = new_trainer(save_steps=2)
        trainer.add_callback(Trim())
        trainer.train()
    """
    killed = at_optimizer_step(3, KILL_ITSELF, 0)
    result = done(train.command("--backend fsdp --out run --max-restarts 1", own_trainer(body), before=killed))
    assert result.out.count("step 1/4") == (1 if goes_on_from else 2)
    assert names_in("run/model") == ["checkpoint-2", "checkpoint-4"]


@full
def test_a_script_that_clears_its_folder_as_it_begins_still_goes_on(train):
    body = "import shutil; shutil.rmtree('run/model', ignore_errors=True); new_trainer(save_steps=2).train()"
    killed = at_optimizer_step(3, KILL_ITSELF, 0)
    result = done(train.command("--backend fsdp --out run --max-restarts 1", own_trainer(body), before=killed))
    assert result.out.count("step 1/4") == 1 and list(losses("run")) == [1, 2, 3, 4]


@full
def test_a_strangers_checkpoint_is_neither_rotated_nor_overwritten(train):
    for name in ("checkpoint-1", "checkpoint-4"):
        Path("old", name).mkdir(parents=True)
        Path("old", name, "theirs").touch()
    knobs(steps=4)
    done(train.command(TRAINER, "--checkpoint-dir old --save-every 2 --keep 1"))
    assert Path("old/checkpoint-1/theirs").exists() and Path("old/replaced-checkpoint-4.1/theirs").exists()


STAGES = """
    for stage, rate in (("first", 1e-3), ("second", 1e-2)):
        result = os.path.join(os.path.dirname(os.environ["GPTLAUNCH_JOB"]), stage + ".pt")
        if not os.path.exists(result):
            trainer = new_trainer({folder}, learning_rate=rate, save_steps=2)
            trainer.train()
            torch.save(trainer.model.state_dict(), result)
            if stage == "first" and os.environ.get("CRASH_BETWEEN") == os.environ["RESTART"]:
                os._exit(1)
"""


@pytest.mark.wide
@pytest.mark.parametrize(
    ("folder", "mishap"),
    [
        pytest.param("stage", at_optimizer_step(7, KILL_ITSELF, 0), id="in the second"),
        pytest.param("'model'", at_optimizer_step(7, KILL_ITSELF, 0), id="in one folder", marks=full),
        pytest.param("stage", at_optimizer_step(5, KILL_ITSELF, 0), id="before its first save", marks=full),
        pytest.param("'model'", once(crash_between=0), id="between the two", marks=full),
        pytest.param("str(os.getpid())", at_optimizer_step(7, KILL_ITSELF, 0), id="in new folders", marks=full),
    ],
)
def test_a_checkpoint_goes_only_to_the_training_that_wrote_it(train, folder, mishap):
    options = f"--backend fsdp {own_trainer(STAGES.format(folder=folder))}"
    done(train.command(options, "--out whole"))
    assert "Restart 1" in done(train.command(options, "--out run --max-restarts 1", before=mishap)).err
    assert losses("run") == losses("whole") and list(losses("run")) == list(range(1, 9))
    torch.testing.assert_close(torch.load("run/second.pt"), torch.load("whole/second.pt"), atol=0, rtol=0)


@full
def test_an_edited_script_still_finds_its_checkpoint_and_another_model_does_not(train):
    options = f"--backend fsdp {own_trainer('new_trainer(str(os.getpid())).train()')}"
    stopped(train.command(options, "--out run", before=at_optimizer_step(2, SIGNAL_ITSELF, 0)))
    text = Path("train.py").read_text()
    Path("train.py").write_text(text.replace("n_layer=1", "n_layer=2"))
    assert "begins another training than the one that saved" in failed(train.command("--resume run --code current"))
    Path("train.py").write_text(f"print('edited')\n{text}")
    assert "step 1/4" not in done(train.command("--resume run --code current")).out
    assert list(losses("run")) == [1, 2, 3, 4]


@full
def test_a_training_that_has_stopped_early_is_not_taken_further_by_a_restart(train):
    body = """
        trainer = new_trainer(max_steps=9, eval_strategy="steps", eval_steps=1, save_steps=1, learning_rate=0)
        trainer.args.metric_for_best_model = "loss"
        trainer.add_callback(t.EarlyStoppingCallback())
        trainer.train()
        assert os.environ["RESTART"] == "1"
    """
    done(train.command("--backend fsdp --out run --max-restarts 1", own_trainer(body)))
    assert list(losses("run")) == [1, 2]
    assert "is complete" in done(train.command("--resume run")).out


@full
@pytest.mark.parametrize("code", [0, 143])
def test_a_training_that_the_script_has_interrupted_by_itself_goes_on(train, code):
    body = f"""
        class TimeIsUp(t.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == 2:
                    control.should_training_stop = control.should_save = True
        trainer = new_trainer()
        trainer.add_callback(TimeIsUp())
        trainer.train()
        raise SystemExit({code} if trainer.state.global_step == 2 else 0)
    """
    train.command("--backend fsdp --out run", own_trainer(body))
    done(train.command("--resume run"))
    assert list(losses("run")) == [1, 2, 3, 4]


@full
@pytest.mark.parametrize("folder", ["f'fold-{fold}'", "'model'"])
def test_a_fold_does_not_get_the_checkpoint_of_the_fold_before(train, folder):
    body = f"""
        for fold in (0, 1):
            if not os.path.exists(f"done-{{fold}}"):
                trainer = new_trainer({folder})
                trainer.train_dataset = trainer.train_dataset[fold::2]
                trainer.train()
                open(f"done-{{fold}}", "w")
                assert os.environ["RESTART"] == "1"
    """
    done(train.command("--backend fsdp --out run --max-restarts 1", own_trainer(body)))
    assert list(losses("run")) == list(range(1, 9))


@full
def test_the_best_checkpoint_stays_although_a_better_step_was_not_saved(train):
    body = """
        trainer = new_trainer(max_steps=12, eval_strategy="steps", eval_steps=2, save_steps=4, save_total_limit=2)
        trainer.args.metric_for_best_model, trainer.args.greater_is_better = "score", True
        trainer.compute_metrics = lambda _: {"score": {4: 1, 6: 2}.get(trainer.state.global_step, 0)}
        trainer.train()
    """
    done(train.command("--backend fsdp --out run", own_trainer(body)))
    assert names_in("run/model") == ["checkpoint-12", "checkpoint-4"]


@full
def test_what_a_callback_puts_into_a_checkpoint_before_the_save_stays_there(train):
    body = """
        class Average(t.TrainerCallback):
            def on_evaluate(self, args, state, control, **_):
                os.makedirs(f"{args.output_dir}/checkpoint-{state.global_step}", exist_ok=True)
                open(f"{args.output_dir}/checkpoint-{state.global_step}/average", "w")
        trainer = new_trainer(eval_strategy="steps", eval_steps=2, save_steps=2)
        trainer.add_callback(Average())
        trainer.train()
    """
    stopped(train.command("--backend fsdp --out run", own_trainer(body), before=at_optimizer_step(2, SIGNAL_ITSELF, 0)))
    done(train.command("--resume run"))
    assert [str(path) for path in sorted(Path("run/model").glob("*/average"))] == [
        "run/model/checkpoint-2/average",
        "run/model/checkpoint-4/average",
    ]


@full
@pytest.mark.parametrize("accum", [1, 2])
def test_batches_whose_labels_are_all_masked_are_no_divergence(train, accum):
    body = f"""
        trainer = new_trainer(max_steps=6, save_steps=3, gradient_accumulation_steps={accum})
        compute, calls = trainer.compute_loss, iter(range(99))
        masked = lambda: torch.nan if next(calls) in (0, 1, 2, 4, 5, 11) else 0
        trainer.compute_loss = lambda *given, **named: compute(*given, **named) + masked()
        trainer.train()
    """
    done(train.command("--backend fsdp --out run", own_trainer(body)))
    assert None in losses("run").values()


@full
def test_a_reported_folder_may_hold_a_log_that_grows(train):
    body = """
        if "GPTLAUNCH_RESUME" not in os.environ:
            os.mkdir("state")
            open("state/log", "w").write("one")
            report(step=1, checkpoint="state")
            report(step=2, loss=1)
            open("state/log", "a").write("two")
            sys.exit(1)
    """
    assert "damaged" not in done(train.command("--max-restarts 1", script(body))).err


@full
def test_keep_leaves_a_loops_best_checkpoint(train):
    body = """
        for step, name in enumerate(("best.pt", "step-2.pt", "step-3.pt"), 1):
            open(name, "w")
            report(step=step, checkpoint=name)
    """
    assert "offered" not in done(train.command("--keep 1", script(body))).out
    assert sorted(path.name for path in Path().glob("*.pt")) == ["best.pt", "step-3.pt"]


@full
@pytest.mark.parametrize("opens_once", [False, True])
def test_a_relative_checkpoint_is_found_after_the_script_has_changed_its_folder(train, opens_once):
    body = f"""
        if {opens_once}:
            reports = open(os.environ["GPTLAUNCH_METRICS"], "a", buffering=1)
            report = lambda **fields: print(json.dumps(fields), file=reports)
        os.makedirs("inner", exist_ok=True)
        os.chdir("inner")
        if "GPTLAUNCH_RESUME" in os.environ:
            sys.exit(print("from", os.environ["GPTLAUNCH_RESUME"]))
        open("saved", "w").close()
        report(step=1, checkpoint="saved")
        os.chdir("..")
        sys.exit(1)
    """
    assert f"from {Path('inner/saved').absolute()}" in done(train.command("--max-restarts 1", script(body))).out


def test_a_reported_checkpoint_that_does_not_exist_does_not_count(train):
    result = train.command("--out run", script("report(step=1, checkpoint='nowhere'); sys.exit(1)"))
    assert "which does not exist" in result.err and "Continue from" not in result.out


@full
def test_a_run_that_is_moved_while_it_is_torn_is_still_mended(train):
    knobs(steps=6)
    kill_all = killed_at("open", "step-4/step")
    with mock.patch("launcher.supervisor.supervise.settle_script"):
        failed(train.command(LOOP, "--out run", before=kill_all))
    shutil.move("run", "moved")
    done(train.command("--resume moved"))
    assert list(losses("moved")) == [1, 2, 3, 4, 5, 6]
