"""The search for a Trainer script's settings, under `rehearse --search` and `run --auto`."""

from pathlib import Path

import pytest

from tests.support.commands import call, dry_run, refusal
from tests.support.rehearsals import GIB, HF, TRAIN, TRAINER, model_folder, rehearsed, script

pytestmark = pytest.mark.full


def test_the_search_keeps_the_global_batch_and_run_auto_takes_its_choice():
    model_folder(num_hidden_layers=8)
    body = TRAIN.replace("rows()", "rows(length=4096)")
    job = f"--gpus 4 --hardware a100-40gb --global-batch 64 --batch 16 {HF} {script(TRAINER, body)}"
    assert not call("plan --json", job).json["fits"]
    job = job.replace("--batch 16", "")
    candidates = rehearsed("--search", job)["candidates"]
    best = candidates[0]
    assert all(one["settings"]["batch"] * one["settings"]["accum"] == 16 for one in candidates)
    assert all(one["step_time_s"] >= best["step_time_s"] for one in candidates if one["needed_bytes"] < 38 * GIB)
    assert dry_run("--auto", job)["job"].items() >= best["settings"].items()


def test_the_search_names_the_fewest_gpus_and_run_auto_refuses():
    model_folder(num_hidden_layers=16)
    job = f"--gpus 1 --hardware a100-40gb --offload none --global-batch 8 {HF} {script(TRAINER, TRAIN)}"
    best = rehearsed("--search", job, outcome="does not fit")["candidates"][0]
    assert (best["outcome"], best["settings"]["gpus"]) == ("fits", 4)
    assert "--gpus 4" in refusal("--auto", job)


def test_the_search_finds_the_offload_under_which_one_gpu_will_do():
    model_folder(num_hidden_layers=32)
    best = rehearsed("--search --hardware a100-40gb", HF, script(TRAINER, TRAIN))["candidates"][0]["settings"]
    assert best["offload"] != "none" and best["batch"] * best["accum"] == 8 and "gpus" not in best


def test_the_search_leaves_the_users_accumulation_alone():
    model_folder()
    candidates = rehearsed("--search --gpus 2 --hardware a100-80gb --accum 8", HF, script(TRAINER, TRAIN))["candidates"]
    assert not any("accum" in one["settings"] for one in candidates)
    assert {one["batch_shapes"]["input_ids"][0] for one in candidates} == {8}


def test_a_global_batch_that_has_to_grow_is_named_and_force_adds_no_gpus():
    model_folder()
    job = f"--hardware l4 --offload none --batch 2 --accum 8 {HF} {script(TRAINER, TRAIN)}"
    assert "the global batch from 16 to 32" in call("rehearse --search", job).out
    assert dry_run("--auto --force", job)["job"]["gpus"] == 1


def test_a_host_that_is_too_small_is_named():
    model_folder()
    Path("small.toml").write_text('base = "a100-80gb"\nhost_memory_gib = 5')
    job = f"--gpus 2 --zero 2 --recompute none -b 2 --offload none --hardware small.toml {HF} {script(TRAINER, TRAIN)}"
    assert "is taken to have 5." in refusal("--auto", job)
