import json
import shlex
from pathlib import Path

import pytest

from tests.support.commands import call, dry_run, refusal
from tests.support.deepspeed_parser import parse_with_deepspeed

SHAPE = "--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --train-iters 200 --clip-grad=0.5"
OLD = "--model-parallel-size 2 --batch-size 3 --warmup 0.05 --checkpoint-activations --checkpoint-num-layers 2"
NEW = (
    "--tensor-model-parallel-size 2 --micro-batch-size 3 --lr-warmup-fraction 0.05 "
    "--recompute-granularity full --recompute-method uniform --recompute-num-layers 2"
)


def job_with(other_args, options=""):
    return {**dry_run(options, ["-o", other_args])["job"], "out": None, "port": None, "other_args": None}


def test_old_current_and_our_own_spellings_give_one_job():
    ours = job_with("", "-g 2 -m 2 -b 3 --warmup-fraction 0.05 -c 2 -l 4 -h 64 -e 4 -q 32 -s 200 --clip 0.5")
    assert job_with(f"{SHAPE} {OLD}", "-g 2") == job_with(f"{SHAPE} {NEW}", "-g 2") == ours


def test_values_that_megatron_spells_differently():
    job = job_with(
        "--adam-beta2 0.98 --num-layers 8 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2 "
        "--data-path 3 synthetic 1 synthetic --save 'my checkpoints' --save-interval 1000 ",
        "-g 2 --backend fsdp",
    )
    assert (job["betas"], job["interleave"], job["data"]) == ([0.9, 0.98], 2, ["synthetic:3", "synthetic:1"])
    assert (Path(job["checkpoint_dir"]).name, job["save_every"]) == ("my checkpoints", 1000)


@pytest.mark.parametrize(
    ("other_args", "expected"),
    [
        ("--num-layer 3", "did you mean --num-layers"),
        ("--lr", "takes one value"),
        ("--fp16 --bf16", "an earlier flag"),
        ("--save 'open", "cannot be split"),
        ("--fp16; mkdir evaluated", "not a flag"),
        ("--lr '$(mkdir evaluated)'", "a number above 0"),
        ("--tokenizer-type BertWordPieceCase", "GPT2BPETokenizer"),
    ],
)
def test_bad_flags_are_refused_and_never_evaluated(other_args, expected):
    assert expected in refusal(["-o", other_args])
    assert not Path("evaluated").exists()


@pytest.mark.parametrize(
    ("layers", "hidden", "heads", "mp", "batch"),
    [(48, 1600, 16, 1, 16), (64, 2304, 16, 1, 8), (72, 3072, 24, 2, 16), (111, 3808, 32, 4, 8)],
)
def test_the_scripts_speed_cases_dry_run(layers, hidden, heads, mp, batch):
    config = {"train_batch_size": batch, "zero_optimization": {"stage": 1}, "fp16": {"enabled": True}}
    Path("speed.json").write_text(json.dumps(config))
    shape = f"-m {mp} -g 16 -n 4 -b {batch} -s 100 -l {layers} -h {hidden} -q 1024 -e {heads} -c 1"
    result = dry_run("--preset ds-gpt2-test", shape, "-o '' -d speed.json")
    assert parse_with_deepspeed(result).train_batch_size == batch * 64 // mp
    assert any("built-in text" in warning for warning in result["warnings"])


@pytest.mark.parametrize(
    ("style", "own_flag"),
    [("megatron", "--zero-stage"), ("megatron-lm", "--recompute-method"), ("megatron-2020", "--warmup")],
)
def test_script_args_say_the_same_job_that_o_reads_back(style, own_flag):
    Path("pretrain_gpt.py").touch()
    options = "-g 4 -m 2 -l 6 -h 96 -e 4 -q 48 -b 3 -c 2 -s 70 --lr 0.004 --precision fp16 --dropout 0.1 --no-save"
    result = dry_run(options, "--script pretrain_gpt.py --script-args", style, "-- --vocab-file v.json")
    flags = result["command"][result["command"].index("--") + 1 :]
    assert own_flag in flags
    assert flags[-2:] == ["--vocab-file", "v.json"]
    text = shlex.join(flags[:-2]).replace("--local_rank '{local_rank}'", "")
    Path("ds.json").write_text(result["files"]["ds_config.json"])
    again = job_with(text.replace(f"{result['job']['out']}/ds_config.json", "ds.json"), "-g 4")
    same = ("mp", "layers", "hidden", "heads", "seq", "batch", "global_batch", "ckpt_layers", "steps", "lr", "min_lr")
    assert all(again[name] == result["job"][name] for name in (*same, "warmup_steps", "precision", "dropout", "zero"))


def test_script_args_refuse_what_the_style_cannot_say():
    Path("pretrain_gpt.py").touch()
    assert "--zero 1" in refusal("--script pretrain_gpt.py --script-args megatron-lm --zero 3")
    assert "--precision fp16" in refusal("--script pretrain_gpt.py --script-args megatron-2020 --precision bf16")
    assert "--no-pipeline-parallel" in dry_run("--script pretrain_gpt.py --script-args megatron --zero 2")["command"]


def megatron_job(style, options=""):
    Path("pretrain_gpt.py").touch()
    return f"-g 2 --script pretrain_gpt.py --script-args {style} {options}"


def test_the_megatron_of_2020_gets_no_minimum_rate():
    result = dry_run(megatron_job("megatron-2020", "--min-lr 1e-5"))
    assert "--min-lr" not in result["command"]
    assert any("--min-lr can take effect only" in warning for warning in result["warnings"])


@pytest.mark.parametrize(
    ("style", "options", "expected"),
    [
        ("megatron-lm", "-m 2", "1"),
        ("megatron-lm", "", None),
        ("megatron-lm", "-m 2 -- --use-torch-fsdp2", None),
        ("megatron", "-m 2 --sequence-parallel", "1"),
        ("megatron", "-m 2", None),
        ("megatron-lm", "--cp 2", "1"),
    ],
)
def test_one_connection_a_device_is_set_where_megatron_insists(style, options, expected):
    assert dry_run(megatron_job(style, options))["env"].get("CUDA_DEVICE_MAX_CONNECTIONS") == expected


def test_offload_and_the_gradients_type_reach_megatron_lm():
    def flags(options):
        return dry_run(megatron_job("megatron-lm", options))["command"]

    assert "--use-precision-aware-optimizer" in flags("--offload optimizer")
    assert "--grad-reduce-in-bf16" in flags("--grad-dtype bf16")
    assert "--grad-reduce-in-bf16" not in flags("")
    assert "--accumulate-allreduce-grads-in-fp32" in flags("--precision fp16 --grad-dtype fp32")
    assert "--mock-data" not in flags("-- --data-path mine")
    assert "--zero 1" in refusal(megatron_job("megatron-lm", "--offload optimizer --zero 0"))


def test_data_for_megatron_is_resolved_or_refused():
    for name, count in (("a", 2000), ("b", 6000)):
        Path(f"{name}.txt").write_text("x" * (count - 1))
        assert call(f"prepare {name}.txt --out {name}/corpus_text_document --tokenizer bytes").code == 0

    def data_path(options):
        command = dry_run(megatron_job("megatron", options))["command"]
        words = command[command.index("--data-path") + 1 :]
        return words[: next(index for index, word in enumerate(words) if word.startswith("--"))]

    first, second = (str(Path(name, "corpus_text_document").absolute()) for name in "ab")
    assert data_path("--data a") == data_path("--data a/corpus") == [first]
    blend = data_path("--data a --data b")
    assert blend[1::2] == [first, second] and int(blend[2]) / int(blend[0]) == pytest.approx(3, abs=0.01)
    assert data_path("--data a:5 --data b") == ["5", first, "1", second]
    assert "gptlaunch prepare" in refusal(megatron_job("megatron", "--data a.txt"))
    assert "is not a file" in refusal(megatron_job("megatron-lm", "--data missing"))
    assert "--train-data NAME" in refusal(megatron_job("megatron-2020", "--data a"))


def test_a_warm_up_that_megatron_would_assert_on_is_refused():
    assert "--warmup-steps 50" in refusal(megatron_job("megatron-lm", "-s 500 --warmup-steps 2000"))


def test_flags_that_agree_are_accepted():
    assert job_with("--pipeline-model-parallel-size 1 --no-pipeline-parallel --lr 1e-3 --lr 0.001")["pp"] == 1


def test_a_stock_scripts_flags_are_passed_over_or_sent_after_the_dashes():
    stock = "--vocab-file v.json --merge-file m.txt --data-impl mmap --tensorboard-dir tb"
    result = dry_run(["-o", stock])
    assert result["job"]["tensorboard"] and sum("skipped" in warning for warning in result["warnings"]) == 4
    for flags in (stock, "--swiglu", "--init-method-std 0.006"):
        error = refusal(megatron_job("megatron"), ["-o", flags])
        assert "after --" in error and "did you mean" not in error


def test_mock_data_agrees_with_synthetic_data():
    assert dry_run("-o '--mock-data --data synthetic'")["job"]["data"] == ["synthetic"]
