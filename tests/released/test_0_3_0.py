"""What 0.3.0 stored beside its Llama `run`: a blend, a stopped Trainer's run, and a comparison."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.data.tokens.megatron import open_token_file
from launcher.hosts.ports import reserve_port
from launcher.store.run.folder import RunFolder
from tests.support.commands import ROOT, call, dry_run
from tests.support.runs import contents, recorded
from tests.support.training import losses


@pytest.fixture(autouse=True)
def _stored(_own_folder):
    shutil.copytree(Path(__file__).with_name("0.3.0"), ".", dirs_exist_ok=True)


def test_its_blend_of_tokens_and_text_goes_on_with_the_same_samples(train):
    """Its tokenizer begins a text with <s>, which 0.3.0 did not write."""
    then = losses(RunFolder("blend"))
    now = train("--resume blend --data squares:3 --data cubes.jsonl:1")
    assert losses(now) == pytest.approx(then, abs=1e-5)


def test_its_token_files_keep_their_meaning_and_are_told_from_new_ones():
    assert open_token_file(Path("squares")).map()[:4].tolist() == [3, 1, 4, 1]
    assert call("prepare cubes.jsonl --tokenizer ./digits --out cubes").code == 0
    assert open_token_file(Path("cubes")).map()[:4].tolist() == [0, 3, 1, 0]
    assert "Prepare the older one again" in " ".join(dry_run("-q 8 --data squares --data cubes")["warnings"])


def test_its_stopped_trainer_goes_on_as_if_it_had_not_been_stopped(train):
    assert call("status trainer --json").json["stopped"]
    resumed = train.command("--resume trainer --script train.py --workdir .")
    assert resumed.code == 0, resumed.err
    assert train.command("--job trainer/job.json --out whole").code == 0
    assert [record["step"] for record in recorded("trainer")] == [1, 2, 3, 4, 5]
    assert losses(RunFolder("trainer")) == pytest.approx(losses(RunFolder("whole")), abs=1e-5)


def test_its_comparison_takes_another_variant_although_defaults_have_changed(train):
    assert json.loads(Path("comparison/zero-0/job.json").read_text())["grad_dtype"] == "bf16"
    finished = contents("comparison/zero-0")
    job = "-l 1 -h 8 -e 1 -q 8 --lr 0.01 --device cpu -s 2 --data synthetic"
    result = train.call("compare --json", job, "--vary zero=0,1,2 --out comparison")
    assert [row["state"] for row in result.json["variants"]] == ["completed"] * 3
    assert contents("comparison/zero-0") == finished
    assert call("list --json").json["comparisons"][0]["out"] == os.path.abspath("comparison")


@pytest.mark.wide
def test_its_launch_sh_continues_its_stopped_trainer():
    """gptlaunch has been upgraded where it was, and the run has stayed where it was."""
    places = {"/tmp/released/gptlaunch/.venv": sys.prefix, "/tmp/released/gptlaunch": ROOT, "/tmp/released": Path.cwd()}
    for file in (Path("trainer/launch.sh"), Path("trainer/job.json")):
        for then, now in places.items():
            file.write_text(file.read_text().replace(then, str(now)))
    with reserve_port() as holder:
        script = Path("trainer/launch.sh")
        script.write_text(re.sub(r"(?<=--master_port )\d+", str(holder.getsockname()[1]), script.read_text()))
        before = recorded("trainer")
        done = subprocess.run(["bash", script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert recorded("trainer")[: len(before)] == before
    assert [record["step"] for record in recorded("trainer")] == [1, 2, 3, 4, 5]
