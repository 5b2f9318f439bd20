"""Training on real cards. They need nothing but pytest and gptlaunch's own dependencies."""

import pytest

from launcher.backends import BACKEND_NAMES
from launcher.cluster.gpus import find_gpus
from launcher.job.parity import allowed, largest_differences
from launcher.store.run_folder import RunFolder
from tests.support.commands import ROOT, in_every_python, real
from tests.support.training import MIXTURES, NOTE_CHOICES, PARITY, job_of, losses

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", BACKEND_NAMES)]


def assert_follows_reference_and_resumes(train, options, model=""):
    has_experts = "--experts" in model
    env = {}
    if has_experts:
        env = in_every_python(
            f"import os, sys\nif 'RANK' in os.environ:\n    sys.path.append({str(ROOT)!r})\n    {NOTE_CHOICES}"
        )
    result = real("run", PARITY, model, options, "--device cuda --save-every 4 --out run", env=env, timeout=900)
    assert result.code == 0, result.err
    folder = RunFolder("run")
    job = job_of(folder)
    assert [rank["device"] for rank in folder.read_status()["ranks"]] == [f"cuda:{n}" for n in range(job.gpus)]
    reference = train.reference_with_ties_of(folder, PARITY, model) if has_experts else train.reference(PARITY, model)
    found = largest_differences(folder.read_metrics(), reference)
    assert found.loss <= allowed(job).loss
    assert found.grad_norm <= allowed(job).grad_norm
    result = real("run --resume run/checkpoints/step-4 --out resumed", timeout=900)
    assert result.code == 0, result.err
    # A GPU's sums need not come out bitwise the same twice.
    assert losses(RunFolder("resumed")) == pytest.approx(losses(folder), abs=allowed(job).loss)


@pytest.mark.parametrize(
    "options",
    [
        "--zero 0 --precision fp32 --no-tf32",
        "--zero 1",
        "--zero 1 --compile",
        "--zero 2 --precision fp16",
        "--zero 3",
        "--zero 3 --offload all",
    ],
)
def test_one_gpu(train, backend, options):
    assert_follows_reference_and_resumes(train, f"--backend {backend} {options}")


@pytest.mark.parametrize(
    "options",
    [
        "--zero 0 --precision fp32 --no-tf32",
        "--zero 1",
        "--zero 2 --precision fp16 --offload optimizer",
        "--zero 3",
        "--zero 2 --mp 2",
        "--zero 1 --mp 2 --sequence-parallel",
        "--zero 1 --pp 2",
    ],
)
def test_two_gpus(train, backend, options):
    if len(find_gpus().visible) < 2:
        pytest.skip("needs two NVIDIA GPUs")
    assert_follows_reference_and_resumes(train, f"--backend {backend} -g 2 {options}")


@pytest.mark.parametrize("options", ["-g 1", "-g 1 --precision fp16 --zero 3", "-g 2 --ep 2", "-g 2 --cp 2"])
@pytest.mark.parametrize("mixture", MIXTURES)
def test_experts_and_context(train, backend, mixture, options):
    if "-g 2" in options and len(find_gpus().visible) < 2:
        pytest.skip("needs two NVIDIA GPUs")
    # The matrix's size. At this learning rate, a deeper mixture soon magnifies any rounding.
    assert_follows_reference_and_resumes(train, f"--backend {backend} {options}", f"{MIXTURES[mixture]} -l 2 -s 6")


def test_an_expert_that_gets_no_token_has_a_gradient_of_zero(train, backend):
    """In bf16 one kernel serves all the experts, and it has to write the idle ones' zeros too."""
    two_tokens = "--arch llama -l 2 -q 1 --global-batch 2 --accum 1 --experts 8 --top-k 1 --no-norm-top-k"
    assert_follows_reference_and_resumes(train, f"--backend {backend} --precision bf16", two_tokens)
