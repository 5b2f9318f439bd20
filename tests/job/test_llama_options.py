"""Describing a Llama: its options, its presets, Hugging Face's configs and Megatron's flags."""

import json
import shlex
from pathlib import Path

import pytest

from launcher.models.rope import RopeScaling
from tests.support.commands import call, dry_run, refusal

# As transformers counts them for the published configs.
PARAMETERS = {
    "llama2-7b": 6_738_415_616,
    "llama3.1-8b": 8_030_261_248,
    "llama3.1-70b": 70_553_706_496,
    "llama3.1-405b": 405_853_388_800,
    "llama3.2-1b": 1_235_814_400,
    "llama3.2-3b": 3_212_749_824,
    "mistral-7b": 7_248_023_552,
    "qwen2.5-0.5b": 494_032_768,
    "qwen2.5-7b": 7_615_616_512,
    "qwen2.5-72b": 72_706_203_648,
    "qwen3-0.6b": 596_049_920,
    "qwen3-8b": 8_190_735_360,
    "qwen3-32b": 32_762_123_264,
    "smollm2-135m": 134_515_008,
    "smollm2-1.7b": 1_711_376_384,
    "mixtral-8x7b": 46_702_792_704,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-235b-a22b": 235_093_634_560,
}
CONFIG = {
    "model_type": "qwen2",
    "num_hidden_layers": 4,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 70,
    "vocab_size": 300,
    "max_position_embeddings": 64,
}
MEGATRONS_LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear"


def test_every_presets_parameter_count_is_exact():
    listed = call("presets --json").json["presets"]
    assert {row["name"]: row["parameters"] for row in listed if "arch" in row["settings"]} == PARAMETERS


def test_a_job_shows_the_options_of_its_own_family_alone():
    llama, gpt2 = dry_run("--arch llama -h 4096 -e 32")["job"], dry_run("")["job"]
    assert (llama["kv_heads"], llama["head_dim"], llama["ffn"], llama["tie_embeddings"]) == (32, 128, 11008, False)
    assert gpt2["arch"] == "gpt2"
    assert "tie_embeddings" not in gpt2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--kv-heads 2", "only with --arch llama"),
        ("--no-tie-embeddings --window 8", "only with --arch llama"),
        ("--preset qwen3-0.6b --arch gpt2", "only with --arch llama"),
        ("--arch llama --kv-heads 3", "does not divide --heads 8"),
        ("--arch llama --head-dim 15", "is odd"),
        ("--arch llama -h 120", "is odd"),
        ("--arch llama -h 100", "cannot be split evenly"),
        ("--preset qwen2.5-0.5b -g 4 -m 4", "does not divide --heads 14"),
        ("--preset llama2-7b -q 8192", "4096 positions"),
    ],
)
def test_a_bad_shape_is_refused_with_values_that_work(options, expected):
    message = refusal(options)
    assert expected in message
    for fix in message.rpartition("Use ")[2].strip().rstrip(".").split(", or "):
        dry_run(options, fix)


@pytest.mark.parametrize(
    ("spelling", "shortest"),
    [
        ("None", "none"),
        ("LINEAR:2.50", "linear:2.5"),
        ("llama3:8:8192", "llama3:8"),
        ('{"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}', "yarn:4:32768"),
        ({"rope_type": "llama3", "factor": 32, "low_freq_factor": 1.0}, "llama3:32"),
    ],
)
def test_a_scaling_has_one_spelling(spelling, shortest):
    assert str(RopeScaling.parse(spelling)) == shortest
    assert RopeScaling.parse(shortest) == RopeScaling.parse(spelling)


@pytest.mark.parametrize(
    "spelling", ["yarn:4", "linear", "linear:0.5", "linear:2:8", "dynamic:2", "linear:nan", "yarn:4:0.5", "{", "4"]
)
def test_a_bad_scaling_is_refused(spelling):
    assert "yarn:FACTOR:ORIGINAL_POSITIONS" in refusal("--arch llama --rope-scaling", [spelling])


def with_config(encoding="utf-8", **changes):
    Path("config.json").write_text(json.dumps(CONFIG | changes), encoding)
    return "--model config.json"


def test_configs_of_transformers_4_and_5_give_one_job():
    yarn = {"factor": 4, "original_max_position_embeddings": 16}
    older = dry_run(with_config("utf-8-sig", rope_theta=500, rope_scaling={"type": "yarn", **yarn}))["job"]
    newer = dry_run(with_config(rope_parameters={"rope_type": "yarn", "rope_theta": 500.0, **yarn}))["job"]
    assert older | {"out": "", "port": 0} == newer | {"out": "", "port": 0}
    assert (newer["rope_theta"], newer["rope_scaling"], newer["qkv_bias"], newer["seq"]) == (500, "yarn:4:16", True, 64)


def test_model_lies_beneath_the_source_that_names_it_and_a_saved_job_outlives_it():
    assert dry_run("--preset llama3.1-8b", with_config(), "-l 6 -q 64 --out run")["job"]["hidden"] == 48
    Path("config.json").unlink()
    job = dry_run("--job run/job.json")["job"]
    assert (job["layers"], job["kv_heads"], job["rope_scaling"]) == (6, 2, "none")


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "gemma2"},
        {"model_type": ["llama"]},
        {"model_type": "llama", "attention_bias": True},
        {"hidden_act": "gelu"},
        {"mlp_bias": True},
        {"partial_rotary_factor": 0.5},
        {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 2, "mscale": 0.7}},
        {"rope_scaling": "yarn"},
        {"quantization_config": {"quant_method": "fp8"}},
        {"auto_map": {"AutoModel": "mine.Model"}},
        {"use_sliding_window": True, "max_window_layers": 2},
        {"use_sliding_window": True, "layer_types": ["full_attention", *["sliding_attention"] * 3]},
        {"hidden_size": "48"},
        {"rms_norm_eps": None},
    ],
    ids=str,
)
def test_a_config_that_cannot_be_honoured_is_refused(change):
    assert "--script" in refusal(with_config(**change))


def megatron_flags(options):
    Path("pretrain_gpt.py").touch()
    command = dry_run(options, "--script pretrain_gpt.py --script-args megatron-lm --no-save")["command"]
    return command[command.index("--") + 1 :]


@pytest.mark.parametrize(
    "options",
    [
        "--preset llama3.2-1b",
        "--preset qwen2.5-7b",
        "--preset qwen3-32b",
        "--preset llama2-7b --window 512 --rope-scaling linear:2",
    ],
)
def test_megatrons_flags_say_the_same_model_that_o_reads_back(options):
    job, again = dry_run(options)["job"], dry_run(["-o", shlex.join(megatron_flags(options))])["job"]
    names = ("arch", "kv_heads", "head_dim", "ffn", "rope_theta", "rope_scaling", "norm_eps", "window", "parameters")
    assert {name: again[name] for name in names} == {name: job[name] for name in names}


def test_o_counts_as_the_command_line_beside_model_which_replaces_a_presets_family():
    job = dry_run(with_config(), ["-o", f"{MEGATRONS_LLAMA} --num-layers 2"])["job"]
    assert (job["layers"], job["ffn"], job["tie_embeddings"]) == (2, 70, False)
    Path("config.json").write_text('{"model_type": "gpt2"}')
    assert dry_run("--preset llama3.2-1b --model config.json -q 64")["job"]["parameters"] == 124_439_808
    Path("job.toml").write_text('arch = "llama"\nkv_heads = 2')
    assert dry_run("--job job.toml --model config.json -q 64")["job"]["parameters"] == 124_439_808


def test_the_search_picks_only_what_megatron_can_run():
    Path("pretrain_gpt.py").touch()
    options = "--preset qwen2.5-7b --script pretrain_gpt.py --script-args megatron-lm -g 7 -n 4 --global-batch 28"
    layouts = call("plan --search --top 0 --json --hardware h100-80gb", options).json["layouts"]
    assert {row["mp"] for row in layouts} == {1, 2, 4}
    assert all(row["zero"] < 2 and 28 % row["pp"] == 0 for row in layouts)


def test_megatrons_own_defaults_hold_for_its_flags():
    job = dry_run("--arch llama -h 4096 -e 32", ["-o", f"{MEGATRONS_LLAMA} --group-query-attention"])["job"]
    assert (job["ffn"], job["tie_embeddings"], job["kv_heads"]) == (10880, True, 1)
    assert dry_run(["-o", MEGATRONS_LLAMA])["job"]["ffn"] == 320


def test_one_of_a_llamas_flags_goes_with_a_llama_and_does_not_make_one():
    assert dry_run(with_config(), ["-o", "--swiglu"])["job"]["arch"] == "llama"
    Path("config.json").write_text('{"model_type": "gpt2"}')
    assert "neither GPT-2 nor a Llama" in refusal("--model config.json", ["-o", "--swiglu"])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--swiglu", "neither GPT-2 nor a Llama"),
        (f"{MEGATRONS_LLAMA} --num-query-groups 2", "--group-query-attention"),
        (f"{MEGATRONS_LLAMA} --rotary-percent 0.5", "whole head"),
        (f"{MEGATRONS_LLAMA} --rotary-percent 10", "whole head"),
        (f"{MEGATRONS_LLAMA} --window-size 8,8", "4095,0"),
    ],
)
def test_megatrons_flags_for_another_model_are_refused(flags, expected):
    assert expected in refusal(["-o", flags])


def test_script_args_refuse_what_megatron_lacks():
    Path("pretrain_gpt.py").touch()
    options = "--script pretrain_gpt.py --preset qwen2.5-0.5b --script-args"
    assert "--script-args megatron-lm" in refusal(options, "megatron")
    assert "--rope-scaling none" in refusal(options, "megatron-lm --rope-scaling yarn:4:8192")
    assert "cannot express --mp 7" in refusal(options, "megatron-lm -g 14 -m 7 --global-batch 8")


def test_a_launch_says_that_a_models_shape_comes_without_its_weights():
    Path("config.json").write_text('{"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4}')
    assert "weights random" in call("run --dry-run --model config.json").out
    assert "weights random" not in call("run --dry-run").out
