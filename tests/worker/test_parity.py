"""One job, three backends, one loss curve."""

import re

import pytest

from launcher.job.parity import allowed, largest_differences
from tests.support.matrix import every_case, pair_cases
from tests.support.training import PARITY, job_of, losses


def short(options):
    return ",".join(
        option.strip().replace(" ", "=") for option in re.sub(r"--(\S{1,4})\S*", r"--\1", options).split("--")[1:]
    )


def assert_follows_reference(train, options, more, spare_layers, record_property):
    chunks = 4 if "--interleave" in options else 2 if "--pp" in options else 1
    base = f"{PARITY} -l {max(2, chunks + spare_layers)}"
    folder = train(base, options, more)
    found, limit = largest_differences(folder.read_metrics(), train.reference(base)), allowed(job_of(folder))
    record_property("differences", list(found))
    assert found.loss <= limit.loss
    assert found.grad_norm <= limit.grad_norm
    return folder


@pytest.mark.parametrize("options", pair_cases(), ids=short)
def test_every_pair_of_settings_follows_the_reference_and_resumes_bitwise(train, options, record_property):
    whole = assert_follows_reference(train, options, "--save-every 7", 1, record_property)
    resumed = train("--resume", whole.path / "checkpoints/step-7", "--out resumed")
    assert losses(resumed) == losses(whole)
    assert resumed.read_metrics()[-1]["val_loss"] == whole.read_metrics()[-1]["val_loss"]


@pytest.mark.full
@pytest.mark.parametrize("options", every_case(), ids=short)
def test_every_combination_follows_the_reference(train, options, record_property):
    assert_follows_reference(train, options, "--no-save --eval-steps 0 --log-every 10", 0, record_property)
