"""A resume with another blend, length or split goes on in each source where it was."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from launcher.data.samples import Samples
from launcher.store.checkpoints.reader import Checkpoint, list_checkpoints
from tests.support.commands import call, dry_run, refusal

JOB = "-l 1 -h 8 -e 1 -q 8 --max-positions 16 --vocab 60000 --backend fsdp --precision fp32 -b 40 --eval-steps 0"
NOTE_WINDOWS = """
import os
from launcher.data.samples import Samples
window = Samples.window
def noted(self, sample):
    tokens = window(self, sample)
    print(sample, *tokens[:-1], file=open(os.environ["GPTLAUNCH_JOB"] + ".seen", "a"))
    return tokens
Samples.window = noted
"""


@pytest.fixture(autouse=True)
def _sources():
    """No token occurs twice. Each source has 1,280 to train on."""
    for number, name in enumerate("abc"):
        np.arange(20_000 * number, 20_000 * number + 1281, dtype=np.uint16).tofile(f"{name}.bin")


def seen(samples):
    """The trainer reads ahead, so only the last reading of each sample that it has made counts."""
    rows = [[*map(int, line.split())] for line in Path("run/job.json.seen").read_text().splitlines()]
    windows = {sample: tokens for sample, *tokens in rows}
    return Counter(token for sample in range(samples) for token in windows[sample])


@pytest.mark.wide
@pytest.mark.parametrize(
    "later",
    [
        ["--data a.bin --data b.bin -s 4"],
        ["--data c.bin:1 --data b.bin:2 --data a.bin:1 -s 4"],
        ["--data b.bin -s 3", "--data a.bin -s 4"],
        ["--data a.bin --data b.bin -q 4 -s 6"],
    ],
    ids=["weights", "added", "left out and back", "shorter"],
)
def test_no_token_is_repeated_or_skipped(train, later):
    train(JOB, "--data a.bin:3 --data b.bin:1 --split 1,0 -s 2 --out run", before=NOTE_WINDOWS)
    for options in later:
        run = train("--resume run", options, before=NOTE_WINDOWS)
    saved, checkpoint = run.read_job(), Checkpoint(list_checkpoints(run.path / "checkpoints")[0])
    trained = seen(checkpoint.manifest["samples"])
    assert max(trained.values()) == 1
    # What the run has not read yet is just what it reads next.
    samples = Samples(saved.job, saved.inputs.data, "training", run.path)
    samples.go_on_from(checkpoint)
    of_a, sample = [token for token in trained if token < 20_000], checkpoint.manifest["samples"]
    while len(of_a) < 1280:
        of_a += [token for token in samples.window(sample)[:-1].tolist() if token < 20_000]
        sample += 1
    assert sorted(of_a) == list(range(1280))


def test_trained_tokens_never_become_validation_data(train):
    train(JOB, "--data a.bin --split 9,1 -s 1 --out run")
    assert "would become validation data" in refusal("--resume run -s 2 --split 8,2")
    assert "would become validation data" in refusal("--resume run -s 2 --split 8,2 --data a.bin")
    assert "name the data again" in refusal("--resume run -s 2 --split 1,0")
    assert dry_run("--resume run -s 2 --split 1,0 --data a.bin")["job"]["split"].startswith("1,0")
    assert dry_run("--resume run -s 2 --split 90,10")["job"]["steps"] == 2
    assert call("run --resume run -s 2 --split 1,0 --data a.bin --setup false").code == 1
    # As its queue starts it.
    assert dry_run("--resume auto --out run")["job"]["split"].startswith("1,0")


def test_that_also_holds_for_a_source_that_comes_back_or_has_grown(train):
    train(JOB, "--data a.bin --data b.bin --split 1,0 -s 1 --out run")
    with open("b.bin", "ab") as file:
        file.write(bytes(16))
    assert "would become validation data" in refusal("--resume run -s 2 --data b.bin --split 1,1")
    train("--resume run -s 2 --data c.bin")
    train("--resume run -s 3")
    assert "would become validation data. Use --split 1,0" in refusal("--resume run -s 4 --data a.bin --split 1,1")
