"""A job's length in tokens or epochs, and the warm-up, steady, decay schedule."""

import json
from pathlib import Path

import numpy as np
import pytest

from launcher.job.learning_rate import learning_rate
from launcher.job.spec import Job
from tests.support.commands import call, dry_run, refusal


def job(*options):
    return dry_run(*options)["job"]


def warned(*options):
    return " ".join(dry_run(*options)["warnings"])


@pytest.fixture
def data():
    """100 windows of 4 tokens."""
    np.ones(401, np.uint16).tofile("a.bin")
    return "--data a.bin --vocab 9 -q 4 --split 1,0"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-s 10k", {"steps": 10_000}),
        ("-s 1.1M --warmup-steps 2K --eval-every 0.5k", {"steps": 1_100_000, "warmup_steps": 2000, "eval_every": 500}),
        ("--save-every 2k", {"save_every": 2000}),
        ("--save-every 2M", {"save_every": "120s"}),
        ("--tokens 10B --global-batch 512", {"tokens": 10**10, "steps": 19_074, "decay_steps": 19_074}),
        ("--tokens 1.4t --global-batch 4096", {"steps": 333_787, "warmup_steps": 33_379}),
        ("--tokens 4096", {"steps": 1}),
        ("--tokens 4097", {"steps": 2}),
        ("--preset gpt3-1.3b --tokens 1e9 --global-batch 512 -q 2048", {"steps": 954}),
    ],
)
def test_counts_become_steps(options, expected):
    found = job(options)
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--eval-every 5m", "such as 500, 10k or 1.5M"),
        ("-s 1.2345k", "a whole number"),
        ("-q 4b", "a whole number"),
        ("--tokens k", "a whole number"),
        ("--tokens 1B -s 5", "--steps and --tokens each set the job's length"),
        ("--tokens 999T -q 1", "more than 2,147,483,647 steps"),
        ("--epochs 1 --data synthetic", "has no end"),
        ("--epochs 1 --image a/b:1 --volume v:/mnt/unseen --data /mnt/unseen/a", "cannot be read here"),
        ("--schedule linear --cooldown-steps 5", "Use --schedule wsd."),
        ("-s 10 --warmup-steps 4 --cooldown-steps 7", "Use --cooldown-steps 6, or --warmup-steps 1."),
        ("--val-data synthetic", "would measure nothing"),
        ("--val-data absent", "--val-data"),
    ],
)
def test_a_recipe_that_cannot_be_meant_is_refused(options, expected):
    assert expected in refusal(options)


def test_a_later_length_replaces_an_earlier_one_of_another_kind():
    Path("job.toml").write_text('tokens = "1M"\n')
    assert job("--job job.toml")["steps"] == 245
    assert "tokens" not in job("--job job.toml -s 7")
    assert "tokens from job.toml is overridden" in warned("--job job.toml -s 7")


def test_a_saved_jobs_steps_follow_its_tokens_unless_they_were_edited():
    dry_run("--tokens 1M --out run")
    assert job("--job run --global-batch 8")["steps"] == 123
    saved = json.loads(Path("run/job.json").read_text())
    Path("run/job.json").write_text(json.dumps(saved | {"steps": 9}))
    assert job("--job run")["steps"] == 9


@pytest.mark.parametrize(
    ("options", "steps"), [("--epochs 2", 50), ("--epochs 0.1 -b 3", 4), ("--epochs 0.07 -b 7", 1)]
)
def test_epochs_are_rounded_up_to_a_step(data, options, steps):
    assert job(data, options)["steps"] == steps


def test_less_than_a_step_is_warned_of(data):
    assert "is less than one step" in warned(data, "--epochs 2 --global-batch 400")


@pytest.mark.wide
def test_the_epochs_of_a_text_count_its_tokens_also_in_a_dry_run():
    Path("long.txt").write_text("All work and no play. " * 20_000)
    prepared = call("prepare long.txt --out tokens --json").json
    steps = -(-((prepared["tokens"] - 1) // 16) // 4)
    for source in ("long.txt --tokenizer gpt2", "tokens"):
        assert job("--epochs 1 -q 16 --split 1,0 --data", source)["steps"] == steps


def test_wsd_warms_up_holds_and_falls_in_a_line():
    wsd = Job.from_json(job("-s 10 --lr 1 --min-lr 0.2 --warmup-steps 2 --cooldown-steps 4"))
    rates = [learning_rate(wsd, step) for step in range(1, 12)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2])
    assert job("-s 1k --schedule wsd")["cooldown_steps"] == 100
    assert "0.001 from step 100 to 900, then falling to 0.0001" in call("run --dry-run -s 1k --schedule wsd").out


def test_a_cool_down_is_branched_from_a_checkpoint_that_only_the_pods_see():
    options = "--image a/b:1 --volume v:/mnt/unseen -l 2 -h 32 -e 4 --cooldown-steps 5k --out /mnt/unseen/cool --resume"
    assert job(options, "/mnt/unseen/steady/checkpoints/step-100")["steps"] == 5100
    assert "Name its checkpoints/step-N" in refusal(options, "/mnt/unseen/steady")


def test_a_large_job_is_warned_of_the_built_in_text_and_of_repeats(data):
    assert "only for trying a set-up" in warned("--tokens 1B")
    assert "a.bin 2,500,000.0 times" in warned(data, "--tokens 1B")
    for options in ("-s 5k", f"{data} -s 5k", f"{data} --epochs 1e6", "--data synthetic --tokens 1B"):
        assert "This job would" not in warned(options)


def test_val_data_leaves_all_the_data_for_training(data):
    np.full(41, 2, np.uint16).tofile("b.bin")
    shown = call("run --dry-run --data a.bin --vocab 9 -q 4 --val-data b.bin").out
    assert "a.bin: 401 training tokens" in shown
    assert "b.bin: 41 validation tokens" in shown
    assert "is also trained on" in warned(data, "--val-data a.bin")
    assert "which goes unused" in warned(data, "--val-data b.bin --split 9,1")
    assert "b.bin has 41 tokens, too few for --seq 50" in refusal(data, "-q 50 --val-data b.bin")
    assert "b.bin holds token id 2" in refusal(data, "--vocab 2 --val-data b.bin")


def passed(*options):
    Path("train.py").write_text("import transformers")
    command = dry_run("--script train.py --script-args", *options)["command"]
    return command[command.index("--") + 1 :]


def test_the_trainer_gets_epochs_and_a_schedule_that_is_ours_one_step_later():
    import torch
    from transformers import HfArgumentParser, TrainingArguments, get_scheduler

    recipe = "--lr 1 --min-lr 0.2 --warmup-steps 2 --cooldown-steps 4"
    parsed = HfArgumentParser(TrainingArguments).parse_args(passed("hf --epochs 1.5", recipe))
    assert parsed.num_train_epochs == 1.5
    optimizer = torch.optim.SGD([torch.nn.Parameter()], lr=1)
    theirs = get_scheduler(parsed.lr_scheduler_type, optimizer, 2, 10, json.loads(parsed.lr_scheduler_kwargs))
    ours = Job.from_json(job("-s 10", recipe))
    for step in range(2, 11):
        assert theirs.lr_lambdas[0](step) == pytest.approx(learning_rate(ours, step))


def test_megatron_lm_gets_the_recipe_in_its_own_flags():
    flags = " ".join(passed("megatron-lm --tokens 1M --cooldown-steps 20"))
    for expected in ("--train-iters 245", "--lr-decay-style WSD", "wsd-decay-style linear", "wsd-decay-iters 20"):
        assert expected in flags
    assert job("-o '--lr-decay-style WSD --lr-wsd-decay-style linear --lr-wsd-decay-iters 20'")["cooldown_steps"] == 20


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("hf --tokens 1M", "and not --tokens"),
        ("hf --schedule wsd", "Give --cooldown-steps"),
        ("megatron-lm --epochs 1", "and not --epochs"),
        ("megatron --schedule wsd", "cannot express --schedule wsd"),
    ],
)
def test_a_script_is_not_given_what_it_cannot_take(options, expected):
    Path("train.py").touch()
    assert expected in refusal("--script train.py --script-args", options)
