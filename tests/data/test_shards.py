"""Other tools' token files, singly and as shards."""

import json
import os
from pathlib import Path

import numpy as np
import psutil
import pytest

from launcher.data.samples import Samples
from launcher.data.tokens.reader import MOST_OPEN_SHARDS, changed_file
from launcher.problems import Failure
from launcher.store.run.folder import RunFolder
from tests.support import token_formats as formats
from tests.support.commands import TINY, call, dry_run, real, refusal
from tests.support.training import losses

TOKENS = np.random.default_rng(0).integers(0, 900, 3000)
HELD_OUT = np.random.default_rng(1).integers(0, 900, 500)
JOB = "--vocab 900 -q 16"
# How each is written, and what has to be said to read it.
FORMATS = {
    "nanogpt": (formats.bare(".bin", np.uint16), ""),
    "bare int32": (formats.bare(".bin", np.int32), "--token-dtype int32"),
    "megatron": (formats.megatron, ""),
    "llm.c": (formats.llm_c, ""),
    "llm.c for llama": (formats.llm_c_wide, ""),
    "npy": (formats.npy(np.uint16), ""),
    "npy of big-endian int64": (formats.npy(">i8"), ""),
    "olmo": (formats.bare(".npy", np.uint32), "--token-dtype uint32"),
    "datatrove": (formats.datatrove(np.uint16), ""),
    "datatrove with only its index": (formats.datatrove(np.uint32, metadata=False), ""),
}


def write_shards(write, folder="shards", count=12):
    """They are numbered without zeros in front, and one is shorter than a window."""
    Path(folder).mkdir()
    for number, tokens in enumerate([TOKENS[:5], *np.array_split(TOKENS[5:], count - 1)]):
        write(f"{folder}/web_train_{number}", tokens)
    for number, tokens in enumerate(np.array_split(HELD_OUT, 2)):
        write(f"{folder}/web_val_{number}", tokens)


def write_nanogpt():
    Path("nano").mkdir()
    TOKENS.astype(np.uint16).tofile("nano/train.bin")
    HELD_OUT.astype(np.uint16).tofile("nano/val.bin")


def staged(*options):
    run = RunFolder(f"run-{len(os.listdir())}")
    dry_run(JOB, *options, "--out", run.path)
    return run


def windows(run, part="training"):
    saved = run.read_job()
    samples = Samples(saved.job, saved.inputs.data, part, run.path)
    return [samples.window(sample).tolist() for sample in range(400)]


@pytest.mark.parametrize("name", FORMATS)
def test_the_same_tokens_give_the_same_samples_in_every_format(name):
    write, options = FORMATS[name]
    write_nanogpt()
    write_shards(write)
    write("whole", TOKENS)
    expected, sharded = staged("--data nano"), staged("--data shards", options)
    for part in ("training", "validation"):
        assert windows(sharded, part) == windows(expected, part)
    split = windows(staged("--data nano/train.bin"))
    assert windows(staged("--data", min(Path().glob("whole.*")), options)) == split
    assert windows(staged("--data shards/*_train_*", options)) == split
    assert windows(staged("--data shards/web_train", options)) == split


@pytest.mark.parametrize(
    "name", [name if name == "llm.c" else pytest.param(name, marks=pytest.mark.full) for name in list(FORMATS)[1:]]
)
def test_and_the_same_losses(name, train):
    write, options = FORMATS[name]
    write_nanogpt()
    write_shards(write)
    job = f"{TINY} {JOB} --backend fsdp -g 2 -s 5"
    expected, run = (
        train(job, "--data", Path("nano").absolute()),
        train(job, options, "--data", Path("shards").absolute()),
    )
    assert losses(run) == losses(expected)
    assert run.last_metrics()["val_loss"] == expected.last_metrics()["val_loss"]


def test_splits_may_be_folders_and_test_shards_are_left_out():
    write_nanogpt()
    for part, tokens in {"train": TOKENS, "validation": HELD_OUT, "test": HELD_OUT[::-1]}.items():
        Path("set", part).mkdir(parents=True)
        np.save(f"set/{part}/0.npy", tokens.reshape(-1, 100))
    assert windows(staged("--data set")) == windows(staged("--data nano"))
    result = call("run --dry-run --data set", JOB)
    assert "3,000 training tokens" in result.out
    assert "500 validation tokens of its own" in result.out
    assert "Left out 1 token file" in result.err


@pytest.mark.parametrize(
    ("suffix", "dtype", "likely"),
    [
        (".npy", np.uint16, "uint16"),
        (".npy", np.uint32, "int32"),
        (".ds", np.uint32, "int32"),
        (".bin", np.int64, "int64"),
    ],
)
def test_a_type_that_is_not_stated_is_asked_for(suffix, dtype, likely):
    formats.bare(suffix, dtype)("a", TOKENS)
    assert f"--token-dtype {likely}." in refusal(JOB, f"--data a{suffix}")
    assert "3,000 training" in call("run --dry-run --split 1,0", JOB, f"--data a{suffix} --token-dtype {likely}").out


@pytest.mark.parametrize(
    ("files", "data", "expected"),
    [
        ("train_data/train train_data/val web/train", "set/**/*.bin", "6,000 training tokens from 2 shards"),
        ("val train/0", "set", "3,000 validation tokens of its own"),
        ("train/c4_train_0 val/c4_train_9", "set", "3,000 validation tokens of its own"),
        ("train/c4_train_0 test/c4_train_9", "set", "Left out 1 token file"),
        ("val a.npy b.npy", "set", "6,000 training tokens"),
        ("train/0 extra/0", "set", "Left out 1 token file"),
        ("val test", "set", "only validation and test data"),
        ("corpus_v1 corpus_v2", "set", "could mean corpus_v1, corpus_v2"),
        ("train val", "set --split 9,1", "val.bin are not read"),
        ("train test", "set/train --val-data set", "3,000 validation tokens"),
        ("web_0 web_1", "set --val-data set/web_1", "is also trained on"),
    ],
)
def test_no_shard_is_trained_on_or_dropped_without_a_word(files, data, expected):
    for name in files.split():
        path = Path("set", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        write = formats.npy(np.uint16) if path.suffix else formats.bare(".bin", np.uint16)
        write(path.with_suffix(""), TOKENS)
    result = call("run --dry-run", JOB, "--data", data)
    assert expected in result.out + result.err


def test_a_wrong_or_needless_type_does_not_pass_in_silence():
    formats.bare(".npy", np.uint32)("wide", TOKENS)
    formats.bare(".dat", np.uint16)("narrow", TOKENS)
    formats.llm_c("stated", TOKENS)
    assert "looks like int32" in call("run --dry-run --data narrow.dat --data wide.npy --token-dtype uint16", JOB).err
    assert "Give another --token-dtype" in refusal("--data narrow.dat --token-dtype uint32", JOB)
    assert "--token-dtype has no effect" in call("run --dry-run --data stated.bin --token-dtype uint32", JOB).err


@pytest.mark.parametrize("name", ["megatron", "llm.c", "npy", "datatrove", "datatrove with only its index"])
@pytest.mark.parametrize("keeps", [0.5, 0.01, 0])
def test_a_dry_run_names_the_one_shard_that_is_cut(name, keeps):
    write_shards(FORMATS[name][0])
    shard = min(Path("shards").glob("web_train_7.*"))
    os.truncate(shard, int(keeps * shard.stat().st_size) // 4 * 4)
    assert f"{shard} is {'cut short' if keeps or 'data' in name else 'empty'}" in refusal(JOB, "--data shards")


def test_a_dry_run_names_the_shard_with_a_stray_token():
    write_shards(formats.llm_c)
    formats.llm_c("shards/web_train_7", TOKENS + 1)
    assert "web_train_7.bin holds token id 900" in refusal(JOB, "--data shards")


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (TOKENS.astype(np.float32), "values of float32"),
        (np.array([[1], [2, 3]], object), "values of object"),
        (np.asfortranarray(TOKENS.reshape(30, 100)), "column by column"),
        (TOKENS - 100, "negative token id"),
    ],
)
def test_an_array_that_is_not_tokens_is_refused(array, expected):
    np.save("a.npy", array)
    assert expected in refusal(JOB, "--data a.npy")


def test_datatroves_tokenizer_and_loss_mask_are_mentioned():
    formats.datatrove(np.uint16)("a", TOKENS)
    Path("a.ds.loss").touch()
    said = call("run --dry-run -q 16 --data a.ds").err
    assert "name the tokenizer some/tokenizer" in said
    assert "a.ds.loss is not used" in said
    said = call("run --dry-run --data a.ds --tokenizer bytes", JOB).err
    assert "different tokenizers: some/tokenizer, bytes" in said
    assert "the tokenizer bytes has ids only up to 255" in said


def test_an_unquoted_pattern_is_explained():
    assert "a pattern in quotes" in call("run --dry-run --data a.npy b.npy").err


def test_only_so_many_shards_are_open_at_once():
    write_shards(formats.llm_c, count=4 * MOST_OPEN_SHARDS)
    windows(staged("--data shards"))
    assert len([file for file in psutil.Process().open_files() if "web_train" in file.path]) == MOST_OPEN_SHARDS


@pytest.mark.parametrize("change", [os.remove, lambda path: formats.llm_c(path[:-4], np.zeros(272))])
def test_a_shard_that_changes_is_noticed_at_a_start_and_while_training(change):
    write_shards(formats.llm_c)
    run, shard = staged("--data shards"), str(Path("shards/web_train_7.bin").absolute())
    streams = list(run.read_job().inputs.data)
    assert changed_file(streams, run.path, 0, 1) is None
    change(shard)
    assert {changed_file(streams, run.path, rank, 3) for rank in range(3)} == {shard, None}
    with pytest.raises(Failure, match=r"web_train_7\.bin (has changed|is gone)"):
        windows(run)


@pytest.mark.wide
def test_shards_that_have_moved_are_the_same_data():
    write_shards(formats.llm_c)
    assert real("run --out run --backend fsdp -s 2 --data shards", TINY, JOB).code == 0
    os.rename("shards", "elsewhere")
    assert "data differs" not in call("run --dry-run --resume run -s 4 --data elsewhere").err
    formats.llm_c("elsewhere/web_train_12", TOKENS)
    assert "data differs" in call("run --dry-run --resume run -s 4 --data elsewhere").err
    assert json.loads(next(Path("run/data").glob("*.shards.json")).read_text())["format"] == 1


def test_a_megatron_script_gets_shards_as_a_blend_by_size():
    Path("train.py").touch()
    Path("shards").mkdir()
    formats.megatron("shards/web_0", TOKENS)
    formats.megatron("shards/web_1", HELD_OUT)
    job = dry_run("--script train.py --script-args megatron-lm --data shards")["job"]
    assert [source.rpartition("/")[2] for source in job["data"]] == ["web_0.bin:3000", "web_1.bin:500"]
    np.save("shards/web_0_train_indexmap_doc_idx.npy", np.arange(4))
    assert dry_run("--script train.py --script-args megatron-lm --data shards")["job"]["data"] == job["data"]
    np.save("shards/web_2.npy", np.arange(4))
    assert "web_2.npy. Prepare" in refusal("--script train.py --script-args megatron-lm --data shards")
    Path("shards/web_2.npy").unlink()
    formats.megatron("shards/web_test", HELD_OUT)
    assert "web_test.bin. Name only" in refusal("--script train.py --script-args megatron-lm --data shards")
    formats.llm_c("other", TOKENS)
    assert "Megatron needs a .bin with an .idx" in refusal("--script train.py --script-args megatron-lm --data other")
