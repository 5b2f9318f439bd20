import json
import os
import subprocess
from pathlib import Path

import jinja2
import pytest

from launcher.templating import fill
from tests.support.commands import call, dry_run, refusal
from tests.support.deepspeed_parser import parse_with_deepspeed
from tests.support.matrix import every_case


def test_deepspeeds_own_parser_reads_every_config_as_we_mean_it():
    for options in (case for case in every_case() if "deepspeed" in case):
        result = dry_run(options, "-l 4 --clip 0 --data synthetic --device", "cuda" if "plain" in options else "cpu")
        parsed, job = parse_with_deepspeed(result), result["job"]
        assert (parsed.train_batch_size, parsed.zero_optimization_stage) == (job["global_batch"], job["zero"])
        assert parsed.bfloat16_config.enabled == (job["precision"] == "bf16")
        assert parsed.float16_config.enabled == (job["precision"] == "fp16")
        assert (parsed.zero_config.offload_optimizer is None) == (job["offload"] == "none")
        assert parsed.gradient_clipping == 0


@pytest.mark.parametrize(
    ("backend", "launcher", "config"),
    [
        ("deepspeed", "deepspeed", "ds_config.json"),
        ("fsdp", "torchrun", "fsdp.json"),
        ("colossalai", "torchrun", "colossalai.json"),
    ],
)
def test_a_dry_run_of_any_size_writes_nothing(backend, launcher, config):
    result = dry_run("--preset gpt3-175b -m 8 --pp 8 -g 8 -n 128 --backend", backend)
    assert result["command"][0] == launcher
    assert (result["job"]["dp"], result["job"]["world_size"], result["job"]["device"]) == (16, 1024, "cuda")
    assert json.loads(result["files"][config])["gradient_accumulation_steps"] == 24
    assert subprocess.run(["bash", "-n"], input=result["files"]["launch.sh"], text=True).returncode == 0
    assert os.listdir() == []


def test_the_readable_dry_run_shows_command_environment_and_files():
    shown = call("run --dry-run --mp 4 --gpus 8").out
    assert all(
        text in shown for text in ("560,640 parameters", "deepspeed --num_nodes 1", "OMP_NUM_THREADS=", '"stage": 1')
    )


def test_one_machine_uses_loopback():
    result = dry_run("--backend fsdp -g 2")
    assert result["command"][result["command"].index("--master_addr") + 1] == "127.0.0.1"
    assert result["env"]["GLOO_SOCKET_IFNAME"].startswith("lo")


def test_an_existing_folder_is_never_overwritten():
    dry_run("--out taken")
    before = Path("taken/job.json").read_bytes()
    assert "--resume auto" in refusal("--out taken -l 3", command="run")
    assert Path("taken/job.json").read_bytes() == before
    Path("other").mkdir()
    Path("other/notes").touch()
    assert "not empty" in refusal("--out other")
    assert "is a file" in refusal("--out other/notes")


def test_users_text_cannot_steer_the_terminal():
    assert "\x1b" not in call("run --dry-run", ["--out", "a\x1b[2Jb"]).out
    assert "\\x1b[2J" in refusal(["--job", "x\x1b[2Jb"])


def test_an_undefined_template_value_is_an_error():
    with pytest.raises(jinja2.UndefinedError):
        fill("fsdp.json")
