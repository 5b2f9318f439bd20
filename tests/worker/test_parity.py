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


def assert_follows_reference(train, options, record_property):
    folder = train(PARITY, options, "--save-every 5")
    found, limit = largest_differences(folder.read_metrics(), train.reference(PARITY)), allowed(job_of(folder))
    record_property("differences", list(found))
    assert found.loss <= limit.loss
    assert found.grad_norm <= limit.grad_norm
    return folder


@pytest.mark.parametrize("options", pair_cases(), ids=short)
def test_every_pair_of_settings_follows_the_reference_and_resumes_bitwise(train, options, record_property, tmp_path):
    whole = assert_follows_reference(train, options, record_property)
    resumed = train("--resume", whole.path / "checkpoints/step-5", "--out", tmp_path / "resumed")
    assert losses(resumed) == losses(whole)
    assert resumed.read_metrics()[-1]["val_loss"] == whole.read_metrics()[-1]["val_loss"]


@pytest.mark.full
@pytest.mark.parametrize("options", every_case(), ids=short)
def test_every_combination_follows_the_reference(train, options, record_property):
    assert_follows_reference(train, options, record_property)
