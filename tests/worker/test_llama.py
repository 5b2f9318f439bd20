"""The llama architecture beside transformers' models, and on every backend."""

from pathlib import Path

import pytest
import torch

from launcher.backends import BACKEND_NAMES
from launcher.job.parity import allowed, largest_differences
from launcher.store.huggingface.model_folder import to_theirs
from launcher.worker.checkpointing.start_weights import huggingface_weights
from launcher.worker.model import make_decoder
from launcher.worker.model.rms_norm import rms_norm
from tests.support.matrix import odd_cases, short
from tests.support.tiny_models import VARIETIES, job_for, tiny_model
from tests.support.training import LLAMAS, PARITY, assert_follows_reference_and_resumes, job_of, losses

TOKENS = torch.randint(259, (2, 25), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("attention", ["flash", "plain"])
@pytest.mark.parametrize("variety", VARIETIES)
def test_logits_and_gradients_are_those_of_transformers(variety, attention):
    theirs = tiny_model(variety)
    theirs.save_pretrained("model")
    job = job_for(Path("model"), seq=24, attention=attention)
    ours, read = make_decoder(job), huggingface_weights(job, ["model/model.safetensors"])
    for name, parameter in ours.named_parameters():
        parameter.data = read(name, 0, parameter.numel()).view_as(parameter)
    assert job.model_spec.parameters == theirs.num_parameters()
    assert [name for name, _ in ours.named_parameters()] == list(job.model_spec.tensors)

    our_logits, their_logits = ours(TOKENS[:, :-1]), theirs(TOKENS[:, :-1]).logits.flatten(0, 1)
    torch.testing.assert_close(our_logits, their_logits, atol=2e-5, rtol=1e-5)
    for logits in (our_logits, their_logits):
        torch.nn.functional.cross_entropy(logits, TOKENS[:, 1:].flatten()).backward()
    for name, parameter in ours.named_parameters():
        spec = job.model_spec.tensors[name]
        expected = theirs.get_parameter(spec.huggingface_name).grad
        torch.testing.assert_close(to_theirs(job.model_spec, spec, parameter.grad), expected, atol=1e-5, rtol=1e-5)


def test_rms_norm_sums_its_squares_in_fp32():
    x = torch.full((2, 64), 300.0, dtype=torch.float16)
    assert not x.square().isfinite().any()
    assert torch.equal(rms_norm(x, torch.ones_like(x[0]), 1e-5), torch.ones_like(x))


# Three tensor ranks divide neither the keys' width nor the MLP's, and the middle one has heads of both groups.
ODD = (
    f"{PARITY} --arch llama -l 7 -h 40 -e 6 --kv-heads 2 --head-dim 10 --ffn 70 --qk-norm --qkv-bias -q 9 --window 4 "
    "--global-batch 18 -s 3"
)
QUICK_ODD_CASES = [
    "--backend deepspeed --zero 2 --accum 3 --mp 3 -g 3 --precision fp32",
    "--backend fsdp --zero 3 --accum 3 --mp 3 --sequence-parallel -c 2 -g 3 --precision fp32",
    "--backend colossalai --zero 0 --accum 3 --mp 6 -g 6 --precision fp32",
]


@pytest.mark.wide
@pytest.mark.thinned("full", keep_every=3)
@pytest.mark.parametrize(
    "options", [*QUICK_ODD_CASES, *(pytest.param(case, marks=pytest.mark.full) for case in odd_cases())], ids=short
)
def test_uneven_sizes_follow_the_reference_and_resume_bitwise(train, options):
    assert_follows_reference_and_resumes(train, ODD, options)


@pytest.mark.wide
@pytest.mark.parametrize("llama", ["qwen3", pytest.param("qwen2", marks=pytest.mark.full)])
def test_a_checkpoint_goes_from_backend_to_backend_and_layout_to_layout(train, llama):
    base = f"{PARITY} {LLAMAS[llama]} --precision fp32 -s 8"
    layouts = ["--mp 4 --pp 1 -g 4 --zero 1", "--mp 1 --pp 2 -g 2 --zero 1", "--mp 2 --pp 1 -g 4 --zero 0"]
    run = train(base, "-s 2 --decay-steps 8 -g 2 --zero 3 --out run-0")
    for number, (backend, layout) in enumerate(zip(BACKEND_NAMES, layouts, strict=True), 1):
        run = train("--resume", run.path, f"--backend {backend} {layout} -b 2 -s {2 * number + 2} --out run-{number}")
    found, limit = largest_differences(run.read_metrics(), train.reference(base)), allowed(job_of(run))
    assert len(losses(run)) == 8
    assert found.loss <= limit.loss
    assert found.grad_norm <= limit.grad_norm


@pytest.mark.parametrize("options", ["--recompute selective", "-c 1"])
def test_recomputing_draws_the_same_dropout_masks(train, options):
    base = f"{PARITY} {LLAMAS['mistral']} -l 2 -s 2 --dropout 0.2 --precision fp32 --backend fsdp --no-save"
    assert losses(train(base, options)) == losses(train(base))
