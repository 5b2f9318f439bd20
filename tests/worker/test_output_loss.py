"""The output layer and the loss, which work a chunk of tokens at a time."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from launcher.job.loss_chunks import chunk_count
from launcher.job.parity import allowed, largest_differences
from launcher.job.spec import Job
from launcher.worker.model import loss
from tests.support.training import LLAMAS, PARITY, job_of

# Three uneven chunks, each of several slices.
JOB = Job(batch=1, seq=770, hidden=16, heads=2, vocab=3000, device="cpu")
IN_THREE_CHUNKS = (
    "from launcher.worker.model import loss\nloss.chunk_count = lambda job: 3\nloss.slice_rows = lambda job: 2"
)


def inputs(dtype=torch.float32, padding=0):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(JOB.seq, JOB.hidden, generator=generator).to(dtype).requires_grad_()
    weight = torch.randn(JOB.vocab + padding, JOB.hidden, generator=generator).div(4).to(dtype).requires_grad_()
    return x, weight, torch.randint(JOB.vocab, (1, JOB.seq), generator=generator)


def plain_loss(x, weight, targets):
    return functional.cross_entropy((x @ weight.T)[:, : JOB.vocab].float(), targets.flatten())


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("expected_gradient", [3.0, 0.5])
def test_it_is_torchs_loss_whatever_gradient_it_expects_and_leaves_padding_out(expected_gradient):
    assert chunk_count(JOB) == 3
    x, weight, targets = inputs(padding=8)
    output_loss = loss.OutputLoss(JOB, range(JOB.vocab))
    output_loss.gradient = expected_gradient
    ours, theirs = output_loss(x, weight, targets), plain_loss(x, weight, targets)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(3 * ours, (x, weight)), torch.autograd.grad(3 * theirs, (x, weight)))
    with torch.no_grad():
        assert output_loss(x, weight, targets) == ours


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 2.0**14)])
def test_in_16_bits_its_gradients_are_about_as_near_to_fp32_as_those_from_whole_logits(dtype, scale):
    x, weight, targets = inputs(dtype)
    output_loss = loss.OutputLoss(JOB, range(JOB.vocab))
    output_loss.gradient = scale
    ours = torch.autograd.grad(scale * output_loss(x, weight, targets), (x, weight))
    whole = torch.autograd.grad(scale * plain_loss(x, weight, targets), (x, weight))
    wide = [tensor.detach().float().requires_grad_() for tensor in (x, weight)]
    exact = torch.autograd.grad(scale * plain_loss(*wide, targets), wide)
    for our_gradient, whole_gradient, exact_gradient in zip(ours, whole, exact, strict=True):
        assert distance(our_gradient, exact_gradient) < 1.5 * distance(whole_gradient, exact_gradient)


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.values = max(self.values, *(leaf.numel() for leaf in tree_leaves(result)))
        return result


@pytest.mark.parametrize(("is_training", "products"), [(True, 3), (False, 1)])
def test_the_logits_never_exist_whole_and_no_product_is_done_twice(is_training, products):
    x, weight, targets = inputs()
    # torch has no count for the product that adds in place.
    in_place = {torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * left[0] * left[1] * right[1]}
    counter = FlopCounterMode(display=False, custom_mapping=in_place)
    with counter, LargestTensor() as largest, torch.set_grad_enabled(is_training):
        value = loss.OutputLoss(JOB, range(JOB.vocab))(x, weight, targets)
        if is_training:
            value.backward()
    assert largest.values == 257 * JOB.vocab
    assert counter.get_total_flops() == products * 2 * JOB.seq * JOB.vocab * JOB.hidden


@pytest.mark.wide
@pytest.mark.parametrize(
    ("options", "model"),
    [
        ("--backend deepspeed -g 2 --zero 3 --precision fp16", LLAMAS["mistral"]),
        ("--backend deepspeed -g 4 --pp 2 -m 2", ""),
        ("--backend fsdp -g 4 --pp 2 --interleave 2 -m 2 --sequence-parallel --precision fp32", LLAMAS["qwen2"]),
        # The last of the four ranks holds only padding.
        ("--backend fsdp -g 4 -m 4 --precision fp32", "--vocab 5 --data synthetic"),
        ("--backend colossalai -g 2 --zero 3 --precision fp16", ""),
        ("--backend colossalai -g 2 --pp 2 --interleave 2", LLAMAS["qwen3"]),
    ],
)
def test_in_chunks_every_kind_of_engine_follows_the_reference_and_validates_alike(train, options, model):
    base = f"{PARITY} -s 3 -l 4 {model}"
    run = train(base, options, before=IN_THREE_CHUNKS)
    found, limit = largest_differences(run.read_metrics(), train.reference(base)), allowed(job_of(run))
    assert found.loss <= limit.loss
    assert found.grad_norm <= limit.grad_norm
    in_one_chunk = train(base, "--backend fsdp --precision fp32")
    assert run.last_metrics()["val_loss"] == pytest.approx(in_one_chunk.last_metrics()["val_loss"], abs=limit.loss)
