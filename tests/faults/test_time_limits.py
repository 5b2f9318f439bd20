"""A job that a scheduler will end has time to save, or is told that it has not."""

from tests.support.commands import TINY, dry_run

LARGE = "--preset gpt3-13b -g 8 --zero 3 --hardware a100-80gb --device cuda"
# Twelve bytes for each of 13 billion parameters, from one node at 1 GB/s.
SAVE_S = 150


def warnings(*options):
    return " ".join(dry_run(*options)["warnings"])


def test_the_default_grace_covers_a_step_and_a_save_and_slurm_signals_that_early():
    assert dry_run(TINY)["job"]["grace"] == 120
    planned = dry_run(LARGE, "--partition p --time 12:00:00")
    grace = planned["job"]["grace"]
    assert grace >= 2 * SAVE_S
    (line,) = [line for line in planned["files"]["job.sbatch"].splitlines() if "--signal" in line]
    assert int(line.rpartition("@")[2]) >= grace


def test_the_default_grace_leaves_half_of_a_short_time_limit_for_training():
    assert dry_run(LARGE, "--partition p --time 00:08:00")["job"]["grace"] == 240


def test_a_grace_that_is_given_is_kept_and_warned_of_if_it_is_too_short():
    assert dry_run(LARGE, "--grace 60")["job"]["grace"] == 60
    assert "so a stop may save nothing" in warnings(LARGE, "--grace 60")
    assert "so a stop may save nothing" not in warnings(LARGE)
