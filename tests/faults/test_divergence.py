"""A model that has diverged is never saved, and never pushes a good checkpoint out."""

from pathlib import Path

import pytest

from launcher.store.run.folder import RunFolder
from tests.support.faults import fault
from tests.support.runs import QUICK, is_finite, recorded, steps_in


def test_a_rate_that_is_far_too_high_leaves_the_last_good_checkpoint(train):
    result = train.command(QUICK, "-s 40 --lr 1e4 --warmup-steps 30 --save-every 1 --keep 1 --out run")
    assert result.code == 1
    assert "Lower --lr 10000" in result.err
    assert "fp16" not in result.err
    (step,) = steps_in("run/checkpoints")
    assert is_finite(Path(f"run/checkpoints/step-{step}"))


@pytest.mark.parametrize("options", ["-s 6", "-s 3", "-s 6 -g 2 --pp 2"])
def test_a_step_with_a_finite_loss_and_gradients_that_are_not_is_not_saved(train, options):
    poison = fault("poison_gradients(at_step=3)")
    result = train.command(QUICK, options, "--save-every 1 --keep 1 --max-restarts 2 --out run", before=poison)
    assert result.code == 1
    assert "After step 3, the weights or the optimizer's state are no longer finite" in result.err
    assert recorded("run")[2]["loss"] is not None
    assert steps_in("run/checkpoints") == [2]
    assert RunFolder("run").read_status()["restarts"] == 0


def test_a_run_that_saves_nothing_still_fails_if_it_ends_diverged(train):
    result = train.command(QUICK, "-s 3 --no-save --out run", before=fault("poison_gradients(at_step=3)"))
    assert result.code == 1
    assert "no longer finite" in result.err


def test_deepspeed_may_not_skip_every_step_without_a_word(train):
    options = "--backend deepspeed --zero 2 -s 10 --log-every 1 --out run"
    result = train.command(QUICK, options, before=fault("overflow_in_every_backward_pass()"))
    assert result.code == 1
    assert "The gradients have not been finite since step 1" in result.err
