"""However many micro-batches a step has, their gradients are added up without losing the small ones."""

import pytest

from tests.support.training import job_of

# Every micro-batch holds the same window, so the mean of their gradients is that of one.
ONE_WINDOW = """
from launcher.data.samples import Samples
window = Samples.window
Samples.window = lambda self, sample: window(self, 0)
"""
JOB = "-l 2 -h 32 -e 4 -q 8 -s 1 --batch 1 --precision bf16 --no-save --eval-steps 0"


def gradient_norm(train, options):
    folder = train(JOB, options, before=ONE_WINDOW)
    return job_of(folder).grad_dtype, folder.read_metrics()[0]["grad_norm"]


@pytest.mark.wide
@pytest.mark.parametrize(
    "options",
    [
        *(f"--backend colossalai --zero {zero} -g 2" for zero in range(4)),
        "--backend deepspeed --zero 0 -g 2",
        *(
            pytest.param(options, marks=pytest.mark.full)
            for options in (
                *(f"--backend colossalai --zero {zero} --pp 2 -g 4" for zero in (0, 1)),
                *(f"--backend {backend} --zero {zero} -g 2" for backend in ("deepspeed", "fsdp") for zero in (1, 2, 3)),
                "--backend deepspeed --zero 0 --pp 2 -g 2",
                "--backend fsdp --zero 0 -g 2",
            )
        ),
    ],
)
def test_the_mean_of_128_equal_gradients_is_that_gradient(train, options):
    _, of_two = gradient_norm(train, f"{options} --accum 2")
    kind, of_many = gradient_norm(train, f"{options} --accum 128")
    assert kind == "fp32"
    assert of_many == pytest.approx(of_two, rel=1e-4)


def test_sums_in_bf16_can_be_asked_for_and_are_far_off(train):
    job = "--backend colossalai --zero 1 --grad-dtype bf16"
    assert gradient_norm(train, f"{job} --accum 128")[1] != pytest.approx(
        gradient_norm(train, f"{job} --accum 2")[1], rel=1e-3
    )
