"""What is said of experts, --ep and --cp before a launch."""

import json
from pathlib import Path

import pytest

from launcher.job.spec import Job
from launcher.layout import Layout
from tests.support.commands import call, dry_run, refusal

# As their makers count them.
PUBLISHED = {
    "mixtral-8x7b": (46_702_792_704, 12_879_925_248),
    "qwen3-30b-a3b": (30_532_122_624, 3_353_032_704),
    "qwen3-235b-a22b": (235_093_634_560, 22_190_763_520),
}
ON_H100S = "--hardware h100-80gb -g 8"


@pytest.mark.parametrize("preset", PUBLISHED)
def test_presets_have_the_published_counts_and_flops_follow_the_active_ones(preset):
    planned = call("plan --json --preset", preset).json
    assert (planned["parameters"], planned["active_parameters"]) == PUBLISHED[preset]
    job = Job.from_json(planned["job"])
    multiplied = planned["active_parameters"] - job.vocab * job.hidden
    attention = 12 * job.layers * job.seq * job.heads * job.head_dim
    assert planned["flops_per_step"] == pytest.approx((6 * multiplied + attention) * job.global_batch * job.seq, 1e-3)
    assert "{:,} parameters, {:,} active".format(*PUBLISHED[preset]) in call("plan --preset", preset).out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--experts 6 --ep 4 -g 4", "--ep 4 does not divide --experts 6, and each rank takes whole experts. Sizes"),
        ("--experts 8 --ep 4 -g 6", "--ep 4 does not divide dp, which is 6"),
        ("--experts 8 --ep 2 -g 2 --cp 2", "--ep 2 does not divide dp, which is 1"),
        ("--experts 4 --top-k 5", "--top-k 5 is more than the 4 --experts"),
        ("--experts 1024 -g 2", "Each rank would hold 1,024 experts, and the limit is 1,023"),
        ("--experts 2048 -g 4", "Use --ep 4, or"),
        ("--experts 4 -h 36 -e 6", "--hidden 36 is not a multiple of 8"),
        ("--ep 2 -g 2", "--ep 2 can be set only for a mixture of experts"),
        ("--top-k 9", "--top-k 9 can be set only for a mixture of experts"),
        ("--router-loss 0.1 --expert-ffn 64", "can be set only for a mixture of experts"),
        ("--cp 3 -g 3 -q 12", "--cp 3 does not divide --heads 8"),
        ("--cp 4 -m 4 -g 16", "--cp 4 does not divide the 2 heads that each rank of --mp 4 has"),
        ("--cp 4 -g 4 -q 30", "--cp 4 does not divide --seq 30"),
        ("--cp 2 -m 2 -g 4 -q 30 --sequence-parallel", "needs --mp 2 x --cp 2 = 4 to divide --seq 30"),
        ("--cp 4 -g 6", "--cp 4 = 4 ranks share each sequence, which does not divide"),
        ("--cp 2 -g 4 --backend fsdp --shard-size 3", "does not divide the 4 data-parallel ranks"),
        ("--experts 4 --ep 2 -g 2 --zero 3", "DeepSpeed cannot run expert parallelism with ZeRO 3"),
        ("--experts 4 --ep 2 -g 2 --zero 2 --backend colossalai", "its MoE plugin has only ZeRO 1"),
    ],
)
def test_what_does_not_divide_is_refused_with_values_that_work(options, words):
    message = refusal(options)
    assert words in message
    fixes = message.strip().rpartition(" Use ")[2].removesuffix(".").replace(", or ", ", ").split(", ")
    for fix in fixes:
        assert call("run --dry-run", options, fix).code == 0, fix


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--experts 4 --top-k 1 --norm-top-k", "the router learns nothing from the text"),
        ("--experts 4", "No Hugging Face model is a GPT-2 with experts, so this one cannot be exported"),
        ("--experts 4 --arch llama --qkv-bias", "cannot be exported"),
        ("--experts 4 --arch llama --no-norm-top-k", "cannot be exported"),
        ("--experts 4 --arch llama --expert-ffn 42", "only with experts_implementation='eager'"),
        ("--experts 4 --arch llama --ffn 64 --expert-ffn 32", "--ffn has no effect"),
    ],
)
def test_a_warning(options, words):
    assert any(words in warning for warning in dry_run(options)["warnings"])


def test_a_dense_job_is_stored_without_the_options_for_experts():
    assert not {"experts", "top_k", "expert_ffn", "router_loss", "ep", "cp"} & dry_run("--arch llama")["job"].keys()
    assert "experts" not in dry_run("--preset mixtral-8x7b --experts 0")["job"]


def test_no_experts_on_the_command_line_make_a_job_files_mixture_dense():
    Path("job.toml").write_text("experts = 8\ntop_k = 3\nrouter_loss = 0.1\n")
    assert "experts" not in dry_run("--job job.toml --experts 0")["job"]
    assert "--top-k 4 can be set only" in refusal("--job job.toml --experts 0 --top-k 4")
    assert dry_run("--preset mixtral-8x7b --experts 0")["job"]["ffn"] == 14336


def test_context_ranks_share_a_batch_and_are_data_parallel_to_the_backend():
    found = dry_run("-g 8 --cp 4 -b 3")
    assert (found["job"]["dp"], found["job"]["global_batch"], found["job"]["shard_size"]) == (2, 6, 8)
    assert json.loads(found["files"]["ds_config.json"])["train_batch_size"] == 3 * 8


@pytest.mark.parametrize(("experts", "width", "mp", "ep"), [(8, 16, 2, 2), (6, 42, 4, 2), (3, 5, 4, 1), (4, 9, 1, 4)])
def test_the_ranks_hold_every_value_of_the_experts_once(experts, width, mp, ep):
    spec = Job(experts=experts, expert_ffn=width, hidden=8).model_spec.tensors["blocks.0.mixture.experts.up"]
    layout, held = Layout(gpus=mp * ep, mp=mp, ep=ep), []
    for rank in range(mp * ep):
        for on_rank, in_whole, length in spec.places(layout, rank):
            assert on_rank + length <= spec.size_on_rank(mp, ep)
            held += range(in_whole, in_whole + length)
    assert sorted(held) == list(range(spec.size))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "has router_jitter_noise = 0.1"),
        ({"model_type": "mixtral", "num_local_experts": 0}, "has num_local_experts = 0"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "has mlp_only_layers = [0]"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2}, "has decoder_sparse_step = 2"),
        ({"model_type": "qwen3_moe", "norm_topk_prob": "yes"}, "which is not true or false"),
        ({"model_type": "qwen2_moe"}, "has the model_type 'qwen2_moe'"),
    ],
)
def test_a_config_that_asks_for_another_mixture_is_refused(keys, words):
    Path("config.json").write_text(json.dumps(keys))
    assert words in refusal("--model config.json")


def test_megatron_lm_gets_both_and_its_flags_are_read_back():
    Path("pretrain.py").write_text("")
    job = "--arch llama --experts 8 --top-k 3 --expert-ffn 96 --no-norm-top-k --router-loss 0.02 -g 8 --ep 4 --cp 2"
    found = dry_run(job, "--script pretrain.py --script-args megatron-lm")
    flags = (
        "--num-experts 8",
        "--moe-router-topk 3",
        "--moe-ffn-hidden-size 96",
        "--moe-router-pre-softmax",
        "--context-parallel-size 2",
        "--expert-model-parallel-size 4",
        "--moe-router-load-balancing-type seq_aux_loss",
        "--moe-aux-loss-coeff 0.02",
    )
    for flag in flags:
        assert flag in " ".join(found["command"])
    read = dry_run("--arch llama -g 8 -o", [" ".join(flags)])["job"]
    for name in ("experts", "top_k", "expert_ffn", "norm_top_k", "router_loss", "ep", "cp"):
        assert read[name] == found["job"][name]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--script-args megatron-lm --arch llama --experts 4 -m 2 -g 2", "only with --sequence-parallel"),
        ("--script-args megatron-lm --arch llama --experts 4 --top-k 1", "Use --no-norm-top-k"),
        ("--script-args megatron-lm --experts 4", "Ours have none. Use --arch llama"),
        ("--script-args megatron-lm --cp 2 -g 2 -q 30", "two parts of a sequence"),
        ("--script-args megatron --experts 4", "cannot express --experts 4"),
        ("--script-args megatron --arch llama --experts 4 --ep 2 -g 2", "Use --script-args megatron-lm"),
        ("--script-args megatron-2020 --cp 2 -g 2", "cannot express --cp 2"),
        ("--script-args hf --cp 2 -g 2", "cannot express --cp 2"),
        ("--script-args hf --ep 2 -g 2", "cannot express --ep 2"),
    ],
)
def test_what_a_script_cannot_be_told_is_refused(options, words):
    Path("train.py").write_text("")
    assert words in refusal("--script train.py", options)


def test_megatron_lms_own_flags_can_even_out_a_pipeline():
    Path("train.py").write_text("")
    job = f"--preset qwen3-235b-a22b {ON_H100S} -n 32 --pp 8 --ep 32 --script train.py --script-args megatron-lm"
    counting = "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"
    assert f"with only {counting} after `--`" in refusal(job)
    assert "which its flags make 95" in refusal(job, "-- --account-for-loss-in-pipeline-split")
    interleaved = f"{job} --interleave 4 --force --"
    assert "--num-layers-per-virtual-pipeline-stage 3" in " ".join(dry_run(interleaved, counting)["command"])
    placed = " ".join(dry_run(interleaved, "--decoder-last-pipeline-num-layers 10")["command"])
    assert "--num-virtual-stages-per-pipeline-rank 4" in placed
    assert "--num-layers-per-virtual" not in placed


def test_the_search_gives_megatrons_experts_tensor_ranks_too():
    Path("train.py").write_text("")
    job = f"--preset mixtral-8x7b {ON_H100S} -n 4 --script train.py --script-args megatron-lm"
    layouts = call("plan --json --search --top 0", job).json["layouts"]
    assert {row["sequence_parallel"] for row in layouts if row["mp"] > 1} == {True}
    assert any("cross nodes" in warning for warning in dry_run(job, "-m 16 --sequence-parallel --force")["warnings"])


def test_the_search_sums_gradients_in_fp32_on_any_backend():
    job = f"plan --json --search --preset qwen3-30b-a3b {ON_H100S} -n 4"
    assert call(job).json["job"]["grad_dtype"] == "fp32"
    assert call(job, "--backend colossalai").json["job"]["grad_dtype"] == "fp32"


def test_a_deepspeed_config_that_cannot_reduce_experts_is_refused():
    Path("ds.json").write_text('{"zero_optimization": {"stage": 2, "contiguous_gradients": false}}')
    assert "contiguous_gradients" in refusal("-d ds.json --experts 4 --ep 2 -g 2")
    assert dry_run("-d ds.json --experts 4 -g 2")["job"]["zero"] == 2


def test_a_scripts_own_sequence_parallelism_is_not_counted_twice():
    Path("train.py").write_text("")
    Path("ds.json").write_text('{"sequence_parallel_size": 2, "data_parallel_size": 2}')
    assert "would count them again. Use --cp 1" in refusal("--script train.py -d ds.json -g 4 --cp 2")
    assert "the trainer has its own, --cp" in refusal("-d ds.json -g 4")


def test_megatrons_defaults_for_experts_are_not_passed_off_as_ours():
    dense = dry_run("-o", ["--num-experts 1"])
    assert "experts" not in dense["job"]
    assert any("dense model" in warning for warning in dense["warnings"])
    stated = "--moe-aux-loss-coeff 0.1 --moe-router-load-balancing-type seq_aux_loss"
    for flags, is_warned in (("", True), ("--moe-aux-loss-coeff 0.1", True), (stated, False)):
        warnings = dry_run("-o", [f"--num-experts 4 {flags}"])["warnings"]
        assert any("Megatron's defaults" in warning for warning in warnings) == is_warned


def test_templates_and_the_list_of_presets_have_the_active_parameters():
    total, active = PUBLISHED["mixtral-8x7b"]
    Path("own").mkdir()
    Path("own/count.j2").write_text("{{ job.active_parameters }}")
    assert dry_run("--preset mixtral-8x7b --templates own")["files"]["count"].strip() == str(active)
    assert f"{total:,} parameters, {active:,} active" in call("presets mixtral-8x7b").out
    assert f"{active:,}" in call("presets").out


@pytest.mark.wide
def test_a_scripts_smoke_test_has_no_more_expert_ranks_than_replicas():
    Path("train.py").write_text("print('trained')")
    job = "--script train.py --script-args megatron-lm --arch llama --experts 8 --ep 4 -g 4"
    assert call("smoke --json", job).json["miniature"]["ep"] == 2


@pytest.mark.full
def test_the_search_spreads_a_large_mixture():
    found = call("plan --json --search --top 0 --preset qwen3-235b-a22b -n 32", ON_H100S).json
    best = found["layouts"][0]
    assert best["fits"]
    assert len({row["ep"] for row in found["layouts"]}) > 1
    assert call("plan --json", best["args"]).json["step_time_s"] == best["step_time_s"]
    fixed = call("plan --json --search --preset qwen3-235b-a22b -n 32 --ep 4", ON_H100S).json["layouts"]
    assert {row["ep"] for row in fixed} == {4}


def test_the_search_splits_only_long_sequences():
    job = "plan --json --search --top 0 --preset llama3.1-8b -n 8 --global-batch 2 --mp 2 --pp 1"
    assert {row["cp"] for row in call(job, ON_H100S, "-q 131072").json["layouts"]} == {16}
    assert {row["cp"] for row in call(job, ON_H100S, "--global-batch 64 -q 4096").json["layouts"]} == {1}


def test_a_router_that_picks_one_expert_can_learn_by_default():
    assert not dry_run("--experts 4 --top-k 1")["job"]["norm_top_k"]
    assert dry_run("--experts 4 --top-k 2")["job"]["norm_top_k"]
    assert dry_run("--experts 4 --top-k 1 --norm-top-k")["job"]["norm_top_k"]
