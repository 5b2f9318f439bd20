"""What is recorded of a script is what ran, also in a plain Accelerator loop and in a process that it starts."""

import json
import shlex
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.commands import call, dry_run, real, refusal, started, wait_until
from tests.support.scripts import (
    LIGHTNING,
    LOOP,
    OWN_SCRIPTS,
    TRAINER,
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
UNPASSED = f"--backend fsdp --script {OWN_SCRIPTS}/with_trainer.py"
ACCELERATE = """
    import os, sys, torch
    from accelerate import Accelerator
    accelerator = Accelerator(gradient_accumulation_steps=2)
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.1))
    first = 0
    if os.path.exists("state"):
        accelerator.load_state("state")
        first = 2
    for step in range(first, 4):
        for part in range(2):
            with accelerator.accumulate(model):
                inputs = torch.full((2, 4), 1.0 + part + 2 * accelerator.process_index)
                loss = model(inputs).square().mean()
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            print(step + 1, loss.item(), file=open(f"seen-{accelerator.process_index}", "a"), flush=True)
        if step == 1:
            accelerator.save_state("state")
            accelerator.wait_for_everyone()
        assert step < 2 or os.environ["RESTART"] == "1"
    torch.save(accelerator.unwrap_model(model).weight, f"weights-{accelerator.process_index}")
"""


@pytest.mark.wide
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (f"{UNPASSED} --lr 1e-5", "--lr is 1e-05, and it runs with 0.01. If the script parses TrainingArguments"),
        (f"{LOOP} --lr 1e-5", "--lr is 1e-05, and it runs with 0.01"),
        pytest.param(f"{UNPASSED} --betas 0.5,0.6", "--betas is 0.5,0.6, and it runs with 0.9,0.999", marks=full),
        pytest.param(f"{UNPASSED} --schedule cosine", "it runs with constant", marks=full),
        pytest.param(f"{UNPASSED} --global-batch 4", "--global-batch is 4, and it runs with 2", marks=full),
        pytest.param(f"{LIGHTNING} --precision bf16", "--precision is bf16, and it runs with fp32", marks=full),
    ],
    ids=["trainer", "loop", "betas", "schedule", "batch", "lightning"],
)
def test_a_value_that_the_script_contradicts_ends_the_run_before_its_first_step(train, options, expected):
    said = failed(train.command(options, "--out run --max-restarts 1"))
    assert expected in said and "Restart" not in said
    assert not Path("run/metrics.jsonl").exists()


@full
def test_values_that_the_script_agrees_with_end_nothing(train):
    knobs(steps=2)
    done(train.command(UNPASSED, "--lr 0.01 --global-batch 2 --steps 2 --betas 0.9,0.999 --schedule constant"))


@full
def test_compare_names_no_winner_among_runs_that_would_be_the_same(train):
    result = train.call("compare --json --force --vary lr=1e-4,1e-3", UNPASSED)
    assert (result.code, result.json["best"]) == (1, None)


@pytest.mark.wide
def test_an_accelerator_loop_trains_together_and_has_its_steps_recorded_across_a_restart(train):
    Path("train.py").write_text(textwrap.dedent(ACCELERATE))
    result = done(train.command("-g 2 --backend fsdp --script train.py --out run --max-restarts 1"))
    assert "its checkpoints are neither checked nor protected" in result.err
    seen = [line.split() for rank in (0, 1) for line in Path(f"seen-{rank}").read_text().splitlines()]
    expected = {step: {float(loss) for at, loss in seen if at == str(step)} for step in (1, 2, 3, 4)}
    assert losses("run") == pytest.approx({step: sum(parts) / 4 for step, parts in expected.items()})
    assert torch.equal(torch.load("weights-0"), torch.load("weights-1"))


@full
def test_an_accelerator_loop_that_reports_by_itself_keeps_its_own_count(train):
    own = "            if accelerator.sync_gradients: report(step=100 * (step + 1), loss=1)\n        if step == 1:"
    body = ACCELERATE.replace("        if step == 1:", own).replace('os.environ["RESTART"] == "1"', "True")
    assert "Accelerator" not in done(train.command("--out run", script(body))).err
    assert list(losses("run")) == [100, 200, 300, 400]


@pytest.mark.wide
def test_ranks_that_never_meet_end_the_run_before_their_first_step(train):
    body = "import torch\ntorch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1).step(); open('made', 'w')"
    assert "trains a model of its own" in failed(train.command("-g 2", script(body)))
    assert not Path("made").exists()
    done(train.command("-g 2 --no-integrations", script(body)))


@full
def test_lightning_on_fewer_devices_than_ranks_fails(train):
    knobs(devices=1)
    assert "Give its Trainer the job's devices" in failed(train.command(LIGHTNING, "-g 2"))


def test_a_module_is_looked_for_to_its_last_part():
    Path("pkg/inner").mkdir(parents=True)
    for name in ("__init__.py", "train.py", "inner/main.py"):
        Path("pkg", name).write_text("raise SystemExit('imported')")
    slurm = "--partition gpu --script"
    assert "pkg has no trian (did you mean train?)" in refusal(slurm, "pkg.trian")
    assert "pkg.train has no more" in refusal(slurm, "pkg.train.more")
    assert "pkg.inner has no __main__" in refusal(slurm, "pkg.inner")
    assert "json has no nothing" in refusal(slurm, "json.nothing")
    assert "pkg has no trian" in refusal(slurm, "pkg.trian --python", sys.executable)
    for found in ("pkg.train", "pkg.inner.main", "json.tool"):
        assert dry_run(slurm, found)["job"]["script"] == found


def wrapper(how):
    command = [sys.executable, str(OWN_SCRIPTS / "with_trainer.py")]
    starts = {
        "subprocess": f"import subprocess; subprocess.run({command}, check=True)",
        "shell": f"os.system({shlex.join(command)!r})",
        "exec": f"os.execv(sys.executable, {command})",
    }
    return script(f"{starts[how]}\nopen('went-on', 'w')")


@full
@pytest.mark.parametrize("how", ["subprocess", "shell", "exec"])
def test_a_training_in_a_process_that_the_script_starts_is_followed(train, how):
    knobs(slow_evaluation=0.2, eval_rows=20, arguments={"eval_strategy": "steps", "eval_steps": 3})
    stopped(train.command(wrapper(how), "--out run"))
    assert list(losses("run")) == [1, 2, 3] and newest("run").step == 3
    assert not Path("went-on").exists()


@full
def test_such_a_training_goes_on_and_can_fail_the_run(train):
    done(train.command(UNPASSED, "-g 2 --out whole"))
    stopped(train.command(wrapper("shell"), "-g 2 --out run", before=once(stop_at=5)))
    assert "The loss has been nan" in failed(train.command("--resume run", before=once(nan_from=7)))
    assert not Path("went-on").exists()
    done(train.command("--resume run"))
    assert losses("run") == losses("whole")


@full
def test_such_a_training_saves_although_a_scheduler_has_ended_the_script_around_it():
    knobs(steps=10**6)
    with started("run", wrapper("subprocess"), "--out run") as process:
        wait_until(lambda: Path("run/metrics.jsonl").exists())
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            member.terminate()
        assert process.wait() == 143
    assert newest("run").step == max(losses("run"))


@full
def test_trls_command_is_followed():
    Path("data").mkdir()
    Path("data/train.jsonl").write_text('{"text": "one two three four"}\n' * 8)
    flags = "--model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name data --max_steps 2 --use_peft"
    flags += " --bf16 false --per_device_train_batch_size 1 --output_dir {out}/model"
    done(real("run --backend fsdp --out run --script", Path(sys.executable).with_name("trl"), "-- sft", flags))
    assert list(losses("run")) == [1, 2] and newest("run").step == 2


@full
def test_a_launcher_of_the_scripts_own_fails_on_several_ranks_and_a_helper_does_not(train):
    Path("steps.py").write_text("import torch; torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1).step()")
    start = "import subprocess; {}; subprocess.run([sys.executable, 'steps.py'], check=True)"
    own_launcher = script(start.format("os.environ['MASTER_PORT'] = '1'"))
    assert "starts a launcher of its own" in failed(train.command("-g 2", own_launcher))
    done(train.command("-g 2", script(start.format("del os.environ['RANK']"))))


@full
def test_a_model_with_lazy_weights_is_followed(train):
    lazy = "import torch; torch.nn.Linear = lambda _, width: torch.nn.LazyLinear(width)"
    knobs(steps=2)
    done(train.command(LIGHTNING, "--out run", before=lazy))
    assert newest("run").step == 2


@full
def test_epochs_overrule_the_steps_that_a_script_has_by_default(train):
    done(train.command(TRAINER, "--epochs 1 --out run"))
    assert max(losses("run")) == 10


def test_a_process_that_the_script_starts_keeps_its_own_sitecustomize(train):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MINE = True")
    body = "import subprocess; subprocess.run([sys.executable, '-c', 'from sitecustomize import MINE'], check=True)"
    done(train.command(f"--env PYTHONPATH={Path('site').absolute()}", script(body)))


@pytest.mark.wide
@pytest.mark.parametrize("kind", [UNPASSED, pytest.param(TRAINER, marks=full)], ids=["plain", "with flags"])
def test_no_record_states_what_only_the_script_knows(train, kind):
    knobs(steps=6)
    stopped(train.command(kind, "--seed 0 --out run", before=once(stop_at=2)))
    done(train.command("--resume run"))
    job = json.loads(Path("run/job.json").read_text())
    assert [job[name] for name in ("arch", "vocab", "parameters", "lr", "steps", "global_batch")] == [None] * 6
    assert (job["seed"], job["gpus"]) == (0, 1)
    assert json.loads(Path("run/status.json").read_text())["saved_step"] == 6
    assert call("status run --json").json["steps"] == 6
    assert dry_run("--job run/job.json")["job"]["left_to_script"] == job["left_to_script"]
