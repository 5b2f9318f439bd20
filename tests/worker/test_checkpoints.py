import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from launcher.store.checkpoints.reader import KINDS, Checkpoint
from launcher.store.run.folder import RunFolder
from tests.support.commands import TINY, call, dry_run, refusal
from tests.support.runs import contents, steps_in
from tests.support.training import PARITY, job_of, losses

EXACT = f"{PARITY} --precision fp32"
SAVED_ON = {
    "deepspeed": "-g 4 -m 2 --zero 3",
    "fsdp": "-g 4 --pp 2 --interleave 2 --zero 2",
    "colossalai": "-g 4 -m 2 --zero 0",
}
RESUMED_ON = {"deepspeed": "-g 4 --pp 2 --zero 1", "fsdp": "-g 4 -m 4 --zero 0", "colossalai": "-g 2 --zero 2"}


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in (folder.path / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def halfway(train):
    runs = {}

    def run_of(backend):
        if backend not in runs:
            runs[backend] = train(EXACT, "-s 5 --decay-steps 10 --backend", backend, SAVED_ON[backend])
        return runs[backend]

    return run_of


@pytest.fixture(scope="module")
def finished_once(train):
    return train(TINY, "-s 6 -g 2 --save-every 2 --backend fsdp")


@pytest.fixture
def finished(finished_once, tmp_path):
    return RunFolder(shutil.copytree(finished_once.path, tmp_path / "run"))


@pytest.mark.parametrize(("source", "target"), list(itertools.product(SAVED_ON, RESUMED_ON)))
def test_a_run_continues_on_any_backend_and_layout(train, halfway, source, target):
    before = contents(halfway(source).path)
    options = f"-s 10 --backend {target} -m 1 --pp 1 --interleave 1 {RESUMED_ON[target]} --out next"
    resumed = train("--resume", halfway(source).path, options)
    assert [record["step"] for record in resumed.read_metrics()] == list(range(1, 11))
    assert losses(resumed) == pytest.approx([record["loss"] for record in train.reference(PARITY)], abs=1e-4)
    assert job_of(resumed).global_batch == 8
    assert contents(halfway(source).path) == before


def test_every_backend_saves_the_same_tensors_once_and_every_rank_writes(halfway):
    checkpoints = [Checkpoint(halfway(backend).path / "checkpoints/step-5") for backend in SAVED_ON]
    for checkpoint in checkpoints:
        stored = [sum(length for *_, length in entry.get("stretches", ())) for entry in checkpoint.files.values()]
        assert sum(stored) == checkpoint.job.model_spec.parameters
        assert sorted(stored)[-4] > checkpoint.job.model_spec.parameters / 8
        assert {Path(name).suffix for name in os.listdir(checkpoint.path)} == {".json", ".safetensors"}
        for (name, shape), kind in itertools.product(checkpoint.manifest["tensors"].items(), KINDS):
            ours, first = (one.read(name, 0, np.prod(shape), kind) for one in (checkpoint, checkpoints[0]))
            np.testing.assert_allclose(ours, first, atol=1e-6)


@pytest.mark.parametrize(
    "options", ["--backend colossalai --zero 3 --precision bf16", "--precision fp16 --optimizer adamw8bit"]
)
def test_precision_and_optimizer_may_change(train, halfway, options):
    resumed = train("--resume", halfway("deepspeed").path, "-s 10 -g 2 -m 1 --out next", options)
    assert losses(resumed) == pytest.approx([record["loss"] for record in train.reference(PARITY)], abs=2e-2)


def test_a_changed_global_batch_goes_on_from_the_same_place_in_the_data(train, finished):
    resumed = train("--resume run -s 8 --global-batch 2")
    assert Checkpoint(resumed.path / "checkpoints/step-8").manifest["samples"] == 6 * 8 + 2 * 2


def test_extending_a_run_keeps_its_schedule_and_a_finished_one_is_left_alone(train, finished):
    assert "already made its 6 steps" in call("run --resume run").out
    assert "stays at" in " ".join(dry_run("--resume run -s 8")["warnings"])
    assert job_of(finished).steps == 6
    rates = [record["lr"] for record in train("--resume run -s 8").read_metrics()]
    assert rates[5:] == pytest.approx([1e-4] * 3)


def test_shortening_a_run_says_that_its_rate_will_not_fall(train):
    train(TINY, "-s 2 --decay-steps 100 --warmup-steps 1 --out run")
    assert "--decay-steps 10 brings it down" in " ".join(dry_run("--resume run -s 10")["warnings"])
    assert "brings it down" not in " ".join(dry_run("--resume run -s 10 --decay-steps 10")["warnings"])


def test_what_cannot_be_resumed_is_refused(finished):
    assert "have 2. Use --layers 2" in refusal("--resume run -s 9 -l 3")
    assert "already made 6" in refusal("--resume run -s 4")
    assert "overwrite the later steps" in refusal("--resume run/checkpoints/step-2 --out run")
    assert "does not exist" in refusal("--resume absent")
    assert "no --out" in refusal("--resume auto")
    dry_run("--out unstarted")
    assert "--resume auto --out" in refusal("--resume unstarted")


def test_different_data_is_called_out(train):
    Path("text.txt").write_text("one text " * 300)
    train(TINY, "-s 1 --data text.txt --out run")
    assert "data differs" not in " ".join(dry_run("--resume run -s 2")["warnings"])
    assert "data differs" in " ".join(dry_run("--resume run -s 2 --data synthetic")["warnings"])
    Path("text.txt").write_text("two text " * 300)
    assert "has changed" in refusal("--resume run -s 2")
    assert dry_run("--resume run -s 2 --data text.txt")["job"]["steps"] == 2


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "cut short": lambda step: os.truncate(step / "rank-1-0.safetensors", 999),
    "missing file": lambda step: (step / "rank-0-0.safetensors").unlink(),
    "flipped bit": lambda step: flip_a_bit(step / "rank-1-0.safetensors"),
    "cut manifest": lambda step: os.truncate(step / "manifest.json", 50),
    "edited manifest": lambda step: (step / "manifest.json").write_text(
        (step / "manifest.json").read_text().replace('"samples": 48', '"samples": 40')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_with_a_word_and_kept(train, finished, damage):
    before = losses(finished)
    DAMAGE[damage](finished.path / "checkpoints/step-6")
    assert "is damaged" in refusal("--resume run/checkpoints/step-6 -s 9")
    assert "Using step-4 instead" in " ".join(dry_run("--resume run")["warnings"])
    assert losses(train("--resume run")) == before
    assert (finished.path / "checkpoints/damaged-step-6.1").is_dir()
    Checkpoint(finished.path / "checkpoints/step-6").verify()


def test_a_checkpoint_from_a_newer_release_is_refused_and_left_alone(finished):
    manifest = finished.path / "checkpoints/step-6/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    assert "Upgrade gptlaunch" in refusal("--resume run")


def test_a_full_disk_fails_clearly_and_spares_the_last_good_checkpoint(train, finished):
    small_files = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    folder, codes = train.attempt("--resume run -s 8 --keep 1", before=small_files)
    assert 1 in codes
    assert "Cannot save step 8" in folder.rank_log(0).read_text() + folder.rank_log(1).read_text()
    assert not (folder.path / "checkpoints/step-8").exists()
    assert saved_steps(train("--resume run")) == [8]


def test_keep_spares_milestones_and_saving_follows_steps_or_time(train):
    assert saved_steps(train(TINY, "-s 9 --save-every 2 --keep 2 --keep-every 4")) == [4, 8, 9]
    # The time counts from the end of the last save, which step 2 may not outlast.
    assert saved_steps(train(TINY, "-s 3 -g 2 --save-every 0.0001s")) in ([1, 2, 3], [1, 3])
    assert not (train(TINY, "-s 1 --no-save").path / "checkpoints").exists()


def test_resume_auto_starts_a_run_and_then_continues_it_in_its_own_checkpoint_folder(train):
    options = f"{TINY} --decay-steps 4 --resume auto --out run --checkpoint-dir elsewhere"
    train(options, "-s 2")
    assert losses(train(options, "-s 4")) == losses(train(TINY, "-s 4"))
    assert steps_in("elsewhere") == [2, 4]
    assert "another run's checkpoints" in refusal("--checkpoint-dir elsewhere")


def test_a_continuation_that_has_not_saved_yet_still_starts_from_its_origin(train, finished):
    dry_run("--resume run/checkpoints/step-4 --out next")
    folder = train("--resume auto --out next")
    assert losses(folder) == losses(finished)
    assert '"started", "step": 4' in folder.messages.events.read_text()


def test_init_from_a_checkpoint_takes_only_the_weights(train, finished):
    fresh = train("--init-from run -s 2 -q 8 -g 2 -m 2")
    assert (job_of(fresh).max_positions, job_of(fresh).hidden) == (16, 32)
    assert [record["step"] for record in fresh.read_metrics()] == [1, 2]
    assert losses(fresh)[0] < losses(finished)[0] - 0.1
