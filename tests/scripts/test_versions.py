"""`--script-args hf` under the last transformers 4.x, and under versions that are refused."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.commands import dry_run, real, refusal
from tests.support.runs import recorded
from tests.support.scripts import EXAMPLES

LAST_4 = f"--env PYTHONPATH={sys.prefix}/transformers-4"
JOB = f"--device cpu --backend fsdp --zero 0 --script {EXAMPLES}/hf_trainer.py --script-args hf"


def done(*parts):
    # By default 4.x reports to every tracker that is installed.
    result = real("run", *parts, "-- --report_to none")
    assert result.code == 0, result.out + result.err


def column(run, name):
    return [record[name] for record in recorded(run) if name in record]


@pytest.mark.wide
def test_under_4_x_the_flags_are_taken_the_steps_followed_and_a_run_resumed():
    done(JOB, LAST_4, "-s 8 --lr 0.01 --min-lr 0.001 --warmup-fraction 0.25 --save-every 5 --out run")
    assert json.loads(Path("run/model/config.json").read_text())["transformers_version"] == "4.57.6"
    rates, losses = column("run", "lr"), column("run", "loss")
    assert rates[:3] == pytest.approx([0, 0.005, 0.01])
    assert 0.001 < rates[-1] < 0.002
    done("--resume run -s 10")
    assert column("run", "step") == list(range(1, 11))
    assert column("run", "loss")[:8] == losses


@pytest.mark.full
def test_4_x_may_come_from_a_setup_command_and_saves_no_token():
    setup = f"--setup 'export PYTHONPATH={sys.prefix}/transformers-4'"
    own = "-- --report_to none --hub_token s3cr3t-v4lue"
    assert real("run", JOB, setup, "-s 4 --lr 0.01 --warmup-fraction 0.5 --out run", own).code == 0
    assert column("run", "lr")[:3] == pytest.approx([0, 0.005, 0.01])
    assert b"s3cr3t" not in Path("run/model/training_args.bin").read_bytes()


@pytest.mark.full
@pytest.mark.parametrize("engine", ["-g 2", "-g 2 --backend deepspeed --zero 2"])
def test_under_4_x_a_killed_run_ends_as_an_unbroken_one(engine):
    job = f"{JOB} {LAST_4} {engine} -s 8 --lr 0.01 --min-lr 0.001 --schedule wsd --cooldown-steps 4 --save-every 3"
    done(job, "--out whole")
    killing = "import os\nfrom transformers import Trainer\nstep = Trainer.training_step\n"
    killing += "def fall(self, *given):\n    if self.state.global_step == 4 and not os.path.exists('fallen'):\n"
    killing += "        open('fallen', 'w'), os._exit(9)\n    return step(self, *given)\nTrainer.training_step = fall\n"
    Path("falls.py").write_text(f"{killing}import runpy\nrunpy.run_path('{EXAMPLES}/hf_trainer.py', None, '__main__')")
    done(job, "--script falls.py --max-restarts 1 --out run")
    assert Path("fallen").exists()
    assert column("run", "loss") == pytest.approx(column("whole", "loss"), abs=1e-5)
    assert column("run", "lr")[-1] == pytest.approx(0.00325)


def with_version(version):
    Path(f"{version}/transformers-{version}.dist-info").mkdir(parents=True)
    return f"{JOB} --env PYTHONPATH={Path(version).absolute()}"


@pytest.mark.parametrize(
    ("version", "options", "expected"),
    [
        ("4.45.2", "--warmup-fraction 0.1", "needs transformers 4.56 or newer, and 4.45.2 is installed"),
        ("4.49.0", "", "needs transformers 4.56 or newer"),
        ("4.57.1", "--lr 1e-4 --min-lr 1e-5", "4.57.5 or newer"),
        ("4.57.1", "--schedule wsd --cooldown-steps 5", "4.57.5 or newer"),
        ("6.0.0", "", "4.56 to 5"),
    ],
)
def test_a_version_that_would_fail_is_refused_before_the_launch(version, options, expected):
    job = with_version(version)
    assert expected in " ".join(dry_run(job, options)["warnings"])
    assert expected in refusal(job, options, "--out run", command="run")
    assert not Path("run").exists()


def test_a_share_of_warm_up_has_its_older_flag_under_4_x():
    job = with_version("4.57.1")
    assert "--warmup_ratio 0.1" in " ".join(dry_run(job, "--warmup-fraction 0.1")["command"])
    assert "--warmup_steps 7" in " ".join(dry_run(job, "--warmup-steps 7")["command"])


@pytest.mark.full
def test_under_4_x_a_deepspeed_schedule_may_be_left_to_a_trainer_that_does_not_warm_up():
    job = f"--device cpu -d {EXAMPLES}/ds_auto.json --script {EXAMPLES}/hf_trainer.py --out run {LAST_4}"
    result = real("run", job, "-- --report_to none --deepspeed {config} --output_dir trained --max_steps 3")
    assert result.code == 0, result.out + result.err
    assert column("run", "step") == [1, 2, 3]
