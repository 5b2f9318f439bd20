"""Mixtures of experts and context parallelism, beyond the parity matrix."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from launcher.backends import BACKEND_NAMES
from launcher.job.parity import allowed, largest_differences
from launcher.store.checkpoints.reader import Checkpoint
from launcher.worker.checkpointing.start_weights import checkpoint_values, huggingface_weights
from launcher.worker.probes.reference import whole_model
from tests.support.commands import TINY, call, dry_run, refusal
from tests.support.faults import fault
from tests.support.matrix import short
from tests.support.tiny_models import MIXTURE_VARIETIES, first_batch, job_for, tiny_model
from tests.support.training import (
    LLAMAS,
    MIXTURES,
    PARITY,
    assert_follows_reference_and_resumes,
    job_of,
    losses,
)

TOKENS = torch.randint(259, (3, 25), generator=torch.Generator().manual_seed(0))
MIXTRAL = f"{PARITY} {MIXTURES['mixtral']} -l 2 -s 4"


def sequence_losses(router_logits, sequences, top_k):
    """Written plainly, one sequence at a time."""
    found = []
    for logits in router_logits.chunk(sequences):
        probabilities, experts = logits.softmax(-1), logits.shape[1]
        chosen = probabilities.topk(top_k).indices.flatten()
        shares = chosen.bincount(minlength=experts) / len(chosen)
        found.append(experts * (shares * probabilities.mean(0)).sum())
    return torch.stack(found)


@pytest.mark.parametrize("variety", MIXTURE_VARIETIES)
def test_logits_are_those_of_transformers_and_gradients_include_the_router_loss(variety):
    theirs = tiny_model(variety)
    theirs.save_pretrained("model")
    job = job_for(Path("model"), seq=24, router_loss=0.7)
    ours = whole_model(job, huggingface_weights(job, ["model/model.safetensors"]))
    assert job.model_spec.parameters == theirs.num_parameters()
    assert [name for name, _ in ours.named_parameters()] == list(job.model_spec.tensors)

    our_logits, output = ours(TOKENS[:, :-1]), theirs(TOKENS[:, :-1], output_router_logits=True)
    torch.testing.assert_close(our_logits, output.logits.flatten(0, 1), atol=2e-5, rtol=1e-5)
    by_layer = torch.stack([sequence_losses(logits, 3, job.top_k).mean() for logits in output.router_logits])
    torch.testing.assert_close(ours.tally[:, 0], by_layer.detach())
    assert ours.tally[:, 1:].sum(1).tolist() == [3 * 24 * job.top_k] * 2

    functional.cross_entropy(our_logits, TOKENS[:, 1:].flatten()).backward()
    (functional.cross_entropy(output.logits.flatten(0, 1), TOKENS[:, 1:].flatten()) + 0.7 * by_layer.sum()).backward()
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained("gradients")
    expected = whole_model(job, huggingface_weights(job, ["gradients/model.safetensors"]))
    for name, parameter in ours.named_parameters():
        torch.testing.assert_close(parameter.grad, expected.get_parameter(name).data, atol=2e-5, rtol=1e-4)


BREAKAGES = {
    "FSDP's expert gradients are not divided by --ep": (
        "--backend fsdp -g 2 --ep 2 --precision fp32",
        "from launcher.worker.engines.base import Engine\nEngine.averages_experts_apart = False",
    ),
    "DeepSpeed's expert gradients are divided by --ep twice": (
        "--backend deepspeed -g 2 --ep 2 --precision fp32",
        "from launcher.worker.engines.deepspeed import DeepSpeed\nDeepSpeed.averages_experts_apart = True",
    ),
    "the router loss counts the choices of only a part of each sequence": (
        "--backend fsdp -g 2 --cp 2 --precision fp32",
        "from launcher.worker.parallel.context import ContextParallel as C\nC.summed = lambda self, counts: 2 * counts",
    ),
    "the router loss misses the loss scale": (
        "--backend fsdp --precision fp16",
        "from launcher.worker.model.decoder import Decoder as D\n"
        "begin = D.begin_step\nD.begin_step = lambda self, seed, gradient: begin(self, seed, 0.5)",
    ),
}


@pytest.mark.wide
@pytest.mark.parametrize("name", BREAKAGES)
def test_the_comparison_notices_when(train, name):
    options, breakage = BREAKAGES[name]
    whole, limit = train.differences(options, MIXTRAL)
    assert whole.loss <= limit.loss
    assert whole.grad_norm <= limit.grad_norm
    broken = train.differences(options, MIXTRAL, before=breakage)[0]
    assert broken.loss > limit.loss or broken.grad_norm > limit.grad_norm


# Such wide experts make up most of the gradient's norm, so that even the limits for 16 bits show a wrong share.
WIDE = f"{PARITY} -l 2 -s 2 --experts 4 --expert-ffn 4096 --router-loss 0"
SCALED_WRONGLY = fault(
    "from launcher.worker.parallel.expert import ExpertParallel\n"
    "make = replace(ExpertParallel, '__init__', lambda self, group=None, scale=1: make(self, group, 0.25))"
)
ONLY_IN_16_BITS = {
    "--backend deepspeed -g 8 --ep 2 --pp 2 -m 2": SCALED_WRONGLY,
    "--backend deepspeed -g 4 --ep 2 --zero 2 --offload optimizer": SCALED_WRONGLY,
    "--backend colossalai -g 4 --ep 2 --pp 2": SCALED_WRONGLY,
    "--backend colossalai -g 4 --ep 4": fault(
        "from launcher.worker.engines import colossalai_fixes as f\nreplace(f, 'count_all_experts_in_norm', slice)"
    ),
}


@pytest.mark.wide
@pytest.mark.thinned("full", keep_every=2)
@pytest.mark.parametrize("options", ONLY_IN_16_BITS, ids=short)
def test_the_norm_counts_every_expert_once_where_fp32_cannot_show_it(train, options):
    whole, limit = train.differences(f"{options} --no-save", WIDE)
    assert whole.grad_norm <= limit.grad_norm / 5
    broken = train.differences(f"{options} --no-save", WIDE, before=ONLY_IN_16_BITS[options])[0]
    assert broken.grad_norm > limit.grad_norm


@pytest.mark.wide
@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_ranks_whose_experts_get_no_token_go_on_and_change_nothing(train, backend):
    """One token of one sequence goes to one of the eight experts, so at least half of each pair of ranks gets none."""
    base = f"{PARITY} --arch llama -l 2 -s 4 -q 1 --global-batch 2 --accum 1 --experts 8 --top-k 1 --no-norm-top-k"
    precision = "fp16" if backend == "colossalai" else "fp32"
    options = f"--backend {backend} --precision {precision} -g 4 -m 2 --ep 2"
    assert_follows_reference_and_resumes(train, base, options)
    assert {record["expert_load_min"] for record in train(base, options).read_metrics()} == {0}


@pytest.mark.wide
@pytest.mark.thinned("full", keep_every=3)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("", "--backend deepspeed -g 3 --cp 3 --zero 3 --precision fp32"),
        (LLAMAS["mistral"], "--backend fsdp -g 6 --cp 3 -m 2 --sequence-parallel --precision fp32"),
        (LLAMAS["qwen3"], "--backend colossalai -g 6 --cp 6 --zero 1 --precision fp32"),
        (LLAMAS["qwen2"], "--backend colossalai -g 4 --cp 2 --pp 2 --zero 0 --precision fp32"),
        (MIXTURES["mixtral"], "--backend fsdp -g 6 --ep 3 --shard-size 2 --precision fp32"),
        (MIXTURES["gpt2-moe"], "--backend deepspeed -g 6 -m 3 --ep 2 --zero 2 --precision fp32"),
    ],
    ids=short,
)
def test_sizes_that_are_no_power_of_two(train, model, options):
    base = f"{PARITY} {model} -l 2 -h 48 -e 6 -q 18 --global-batch 12 -s 3"
    assert_follows_reference_and_resumes(train, base, options)


@pytest.mark.wide
def test_a_checkpoint_goes_through_every_backend_ep_and_cp(train):
    base = f"{MIXTRAL} --precision fp32 -s 10"
    layouts = [
        "--backend fsdp -g 4 --ep 2 --cp 1 --mp 2 --zero 3",
        "--backend colossalai -g 2 --ep 1 --cp 2 --mp 1 --zero 1",
        "--backend deepspeed -g 4 --ep 2 --cp 2 --mp 1 --zero 0",
        "--backend deepspeed -g 2 --ep 1 --cp 1 --mp 2 --zero 3",
    ]
    run = train(base, "-s 2 --decay-steps 10 -g 2 --ep 2 --zero 2 --out run-0")
    for number, layout in enumerate(layouts, 1):
        run = train("--resume", run.path, layout, f"-b 2 -s {2 * number + 2} --out run-{number}")
    found = largest_differences(run.read_metrics(), train.reference(base))
    assert max(found) <= allowed(job_of(run)).loss


@pytest.mark.wide
def test_the_metrics_of_the_routing_are_the_same_on_any_layout_and_reach_the_report(train):
    base = f"{MIXTRAL} --precision fp32 --backend fsdp --log-every 3 --save-every 1"
    alone = train(base, "--accum 1 --out alone")
    spread = train(base, "-g 8 --ep 2 --cp 2 --pp 2 -c 1")
    split = train(base, "-g 2 -m 2 --sequence-parallel")
    for key in ("router_loss", "expert_load_max", "expert_load_min"):
        expected = [record[key] for record in alone.read_metrics()]
        assert [record[key] for record in spread.read_metrics()] == pytest.approx(expected, abs=1e-5)
        assert [record[key] for record in split.read_metrics()] == pytest.approx(expected, abs=1e-5)

    checkpoint = Checkpoint(alone.path / "checkpoints/step-1")
    model = whole_model(checkpoint.job, checkpoint_values(checkpoint))
    model(first_batch(alone, first=8)[:, :-1])
    even = 8 * 16 * 2 / 6
    second = alone.read_metrics()[1]
    assert second["router_loss"] == pytest.approx(model.tally[:, 0].mean().item())
    assert second["expert_load_max"] == pytest.approx(model.tally[:, 1:].max().item() / even)
    assert second["expert_load_min"] == pytest.approx(model.tally[:, 1:].min().item() / even)
    assert call("report alone --out report.html").code == 0
    assert "Load of the busiest and the idlest expert" in Path("report.html").read_text()


@pytest.mark.full
def test_the_router_loss_evens_the_load(train):
    base = "--arch llama --experts 8 --expert-ffn 64 -q 32 -b 8 -s 150 --precision fp32 --backend fsdp --no-save"
    with_it, without = train(base).last_metrics(), train(base, "--router-loss 0").last_metrics()
    assert with_it["router_loss"] < 1.1 < without["router_loss"]
    assert with_it["expert_load_max"] < 2 < without["expert_load_max"]


@pytest.mark.parametrize("variety", ["mixtral", "qwen3-moe"])
@torch.no_grad()
def test_each_rank_loads_its_own_experts_from_hugging_faces_files(train, variety):
    original = tiny_model(variety)
    original.save_pretrained("base", max_shard_size="60KB")
    options = "-q 24 -s 1 --lr 1e-4 --precision fp32 --eval-steps 0 --backend fsdp --no-save --global-batch 4"
    tokens = first_batch(train("--init-from base", options))
    logits = original(tokens[:, :-1]).logits.flatten(0, 1)
    expected = functional.cross_entropy(logits, tokens[:, 1:].flatten()).item()
    assert losses(train("--init-from base", options, "-g 8 -m 2 --ep 2 --zero 3")) == pytest.approx(
        [expected], abs=1e-5
    )


def test_a_mixture_keeps_its_configs_router_loss_and_says_what_a_resume_cannot_or_does_change(train):
    original = tiny_model("mixtral")
    original.config.router_aux_loss_coef = 0.02
    original.save_pretrained("base")
    train("--init-from base -q 24 -s 1 --eval-steps 0 --backend fsdp --out run")
    assert call("export run --out model").code == 0
    assert json.loads(Path("model/config.json").read_text())["router_aux_loss_coef"] == 0.02
    warnings = dry_run("--resume run -s 2 --router-loss 0.5")["warnings"]
    assert any("router_loss = 0.5" in warning for warning in warnings)
    message = refusal("--resume run -s 2 --experts 0")
    assert "cannot turn a dense model into a mixture of experts, or back" in message
    assert "None" not in message


@pytest.mark.full
def test_mixtures_are_compared_and_one_of_any_width_is_evaluated(train):
    job = f"{TINY} -s 2 --arch llama --experts 4 --expert-ffn 42 --backend fsdp --device cpu"
    compared = train.call("compare --json --out sweep --vary top_k=2,3", job)
    assert compared.code == 0, compared.err
    run = train(job, "--out run")
    Path("text.txt").write_text("Some words to be scored. " * 20)
    assert 0 < call("eval --json", run.path, "--data text.txt").json["loss"] < 10


@pytest.mark.wide
@pytest.mark.parametrize("zero", [1, 3])
def test_in_8_bits_the_tensor_ranks_of_deepspeed_keep_the_same_router(train, zero):
    """A checkpoint holds only the first rank's, so the others show in a resumed run."""
    job = f"{TINY} -s 12 --save-every 10 --lr 1e-2 --arch llama --experts 6 --expert-ffn 48 -g 2 -m 2 --zero {zero}"
    options = f"{job} --optimizer adamw8bit --precision fp32 --eval-steps 0"
    unmended = "from launcher.worker.engines import deepspeed_fixes as f\nf.keep_tensor_ranks_copies_equal = print"
    for before, is_bitwise in (("", True), (unmended, False)):
        whole = train(options, before=before)
        resumed = train("--resume", whole.path / "checkpoints/step-10", f"--out resumed-{is_bitwise}", before=before)
        assert (losses(resumed) == losses(whole)) == is_bitwise


def test_dropout_draws_the_same_masks_when_recomputed(train):
    base = f"{MIXTRAL} -s 2 --dropout 0.2 --precision fp32 --backend fsdp --no-save -g 4 --cp 2 --ep 2"
    assert losses(train(base, "-c 1")) == losses(train(base))


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_compiling_changes_nothing(train, backend):
    found, limit = train.differences(f"--backend {backend} -g 4 --ep 2 --cp 2 --compile --precision fp16", MIXTRAL)
    assert found.loss <= limit.loss
    assert found.grad_norm <= limit.grad_norm
