"""Job files with [tables] and presets, and `init`, which writes them."""

import re
import tomllib
from pathlib import Path

import pytest

from tests.support.commands import ROOT, TINY, call, dry_run, refusal

SECRET = "hf_" + "a1" * 16


def job(*options):
    return dry_run(*options)["job"] | {"out": None, "port": None}


def written(text):
    Path("job.toml").write_text(text)
    return "--job job.toml"


def test_tables_are_only_headings():
    grouped = """
        seed = 7
        [model]
        layers = 3
        arch = "llama"
        rope_scaling = {rope_type = "linear", factor = 2.0}
        [training.optimizer]
        lr = 3e-4
        [data]
        data = "synthetic"
        [wandb]
        [slurm.job]
        name = "first"
        [launch.env]
        NOTE = "x"
    """
    flags = "--seed 7 -l 3 --arch llama --rope-scaling linear:2 --lr 3e-4 --data synthetic --env NOTE=x"
    assert job(written(grouped)) == job(flags, "--name first")


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("[a]\nlr = 1\n[b]\nLR = 2", "sets lr twice, under 'a' and under 'b'"),
        ("steps = 9\n[train]\nsteps = 2", "sets steps twice, at the top and under 'train'"),
        ("[eval]\nsteps = 2", "Write eval_steps"),
        ("[validation]\ndata = 'synthetic'", "Write val_data"),
        ("[eval]\nbatch = 2", "Validation has no batch of its own"),
        ("[warmup]\nsteps = 2", "Write warmup_steps"),
        ("[optimizer]\nname = 'adamw'", "Write optimizer = "),
        ("[scheduler]\nname = 'cosine'", "Write schedule = "),
        ("[run]\nname = 'first'", "Write out = "),
        ("[preset]\nname = 'gpt2'", "Write preset = "),
        ("[checkpoint]\nsteps = 2", "Write save_every"),
        ("[lr_scheduler]\nsteps = 2", "decay_steps"),
        ("[eval.loop]\nsteps = 2", "under [eval.loop] would be read as"),
        ("[test]\ndata = 'synthetic'", "Write val_data"),
        ("script = 'train.py'\n[args]\nlr = 0.5", "has a table for args"),
        ("[train]\nlearning_rate = 1", "did you mean lr?"),
        ("[[data]]\npath = 'x'", "data in job.toml must be text"),
        ("preset = 3", "must be a name"),
        ("preset = 'gpt2-medum'", "did you mean gpt2-medium"),
    ],
)
def test_a_key_that_would_be_misread_is_refused(text, answer):
    assert answer in refusal(written(text))


@pytest.mark.parametrize("text", ["", "# gpus = 8\n", "[layout]\n", "{}"])
def test_a_file_that_sets_nothing_is_warned_of(text):
    assert any("job.toml sets nothing" in warning for warning in dry_run(written(text))["warnings"])
    assert not any("sets nothing" in warning for warning in dry_run(written('preset = "gpt2"'))["warnings"])


def test_a_secret_in_a_table_is_not_stored():
    shown = call("run --dry-run --json", written(f"[launch]\nENV = ['HF_TOKEN={SECRET}']"))
    assert shown.json["job"]["env"] == ["HF_TOKEN"]
    assert SECRET not in shown.out


def test_a_files_preset_lies_beneath_its_keys_and_the_command_lines_presets():
    assert job(written("preset = 'gpt2'\nlayers = 2")) == job("--preset gpt2 -l 2")
    assert job(written("preset = 'gpt2'"), "--preset gpt2-medium") == job("--preset gpt2 --preset gpt2-medium")


JOBS = [
    "",
    "--mp 4 --gpus 8 --no-save --betas 0.8,0.9 --split 8,1,1 --hang-timeout 10m --profile 3:4",
    "--preset llama3.1-8b -g 8 -n 2 --tokens 10B --lr 3e-4 --save-every 30m --hardware h100-80gb --zero 3 -b 1 "
    "--partition 7 --time 90 --sbatch=--qos=high --sbatch=--comment=é",
    "--arch llama --rope-scaling yarn:4:64 --data synthetic:2 --data notes.txt:1 --cooldown-steps 5 -o '--seed 3'",
    f"-d {ROOT}/examples/ds_auto.json --script train.py --script-args hf -b 4 --setup 'a\nb' -- --x '\"y\\' 1",
]


@pytest.fixture
def _inputs():
    Path("notes.txt").write_text("some text " * 20000)
    Path("train.py").touch()


@pytest.mark.usefixtures("_inputs")
@pytest.mark.parametrize("options", JOBS)
def test_init_writes_the_job_that_the_flags_describe(options):
    result = call("init", options)
    assert (result.code, result.err) == (0, "")
    assert job("--job job.toml") == job(options)
    assert call("init --job job.toml --out sub/again.toml").code == 0
    assert job("--job sub/again.toml") == job(options)


@pytest.mark.usefixtures("_inputs")
@pytest.mark.parametrize("options", JOBS)
def test_init_turns_a_run_into_a_job_file(options):
    dry_run("--out run", options)
    assert call("init --job run").code == 0
    ours, saved = job("--job job.toml"), job("--job run")
    assert ours | {"stated_in_config": None} == saved | {"stated_in_config": None}


def test_the_file_keeps_values_as_they_were_typed_and_each_of_its_examples_is_a_valid_key():
    assert call("init --tokens 10B --lr 3e-4 --data corpus --gpus 2").code == 0
    text = Path("job.toml").read_text()
    tables = tomllib.loads(text)
    assert (tables["batch"], tables["layout"]) == ({"tokens": "10B"}, {"gpus": 2})
    assert (tables["optimizer"], tables["data"]) == ({"lr": 3e-4}, {"data": ["corpus"]})
    Path("all.toml").write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", text))
    assert len(call("init --json --job all.toml --out more.toml").json["settings"]) > 12


def test_init_overwrites_nothing_refuses_bad_values_and_warns_of_a_job_that_would_be_refused():
    Path("job.toml").write_text("mine")
    assert "nothing is ever overwritten" in refusal(command="init")
    assert "--out is the job file" in refusal("--out runs/first", command="init")
    assert "--gpus must be" in refusal("--gpus many --out new.toml", command="init")
    assert "UTF-8" in refusal(["--data", "a\udcff"], "--out new.toml", command="init")
    assert [path.name for path in Path().iterdir()] == ["job.toml"]
    assert Path("job.toml").read_text() == "mine"
    partial = call("init", TINY, f"--mp 4 --env HF_TOKEN={SECRET} --out new.toml")
    assert partial.code == 0
    assert "as it stands is refused" in partial.err
    assert SECRET not in Path("new.toml").read_text()


def test_init_from_a_run_says_that_its_deepspeed_config_is_needed_again():
    Path("ds.json").write_text('{"zero_optimization": {"stage": 2, "overlap_comm": false}}')
    dry_run("-d ds.json --out run")
    assert "The new file needs the original" in call("init --job run").err
    assert not call("init -d ds.json --out other.toml").err


def test_a_scripts_file_offers_no_key_that_would_not_reach_it():
    Path("train.py").touch()
    call("init --script train.py")
    call("init --script train.py --script-args hf --out passed.toml")
    plain, passed = Path("job.toml").read_text(), Path("passed.toml").read_text()
    assert ("# lr =" in plain, "# script_args =" in plain) == (False, True)
    assert ("# lr =" in passed, "Default: 0.001" in passed) == (True, False)


def test_new_arguments_for_a_script_name_those_that_they_drop():
    Path("train.py").touch()
    file = written('script = "train.py"\nargs = ["--output_dir", "x", "--max_steps=6", "--fp16 hush"]')
    warnings = dry_run(file, "-- --max_steps 8")["warnings"]
    assert any(warning.endswith("It no longer gets --output_dir, --fp16.") for warning in warnings)
