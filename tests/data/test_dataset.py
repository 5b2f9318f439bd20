import json
import os
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.data.order import Blend, shuffled
from launcher.data.samples import Samples
from launcher.data.tokenizer import load_tokenizer
from launcher.job.spec import Job
from launcher.problems import Failure
from launcher.store.run.streams import Stream
from tests.support.commands import call, dry_run, refusal


def prepare(prefix="corpus/books_text_document", tokenizer="bytes"):
    Path("text.txt").write_text("All work and no play. " * 200)
    assert call("prepare text.txt --tokenizer", tokenizer, "--out", prefix).code == 0


def samples(options, part="training"):
    out = Path(f"run-{len(os.listdir())}")
    dry_run(options, "--out", out)
    saved = json.loads((out / "job.json").read_text())
    return Samples(Job.from_json(saved), [Stream.from_json(stream) for stream in saved["inputs"]["data"]], part, out)


@given(st.integers(1, 700), st.integers(0, 2**40))
def test_the_shuffle_is_a_permutation(count, key):
    assert sorted(shuffled(position, count, key) for position in range(count)) == list(range(count))


@given(st.lists(st.integers(1, 50), min_size=1, max_size=5), st.integers(0, 10**9))
def test_a_blend_keeps_its_proportions_everywhere_and_skips_no_sample(weights, first):
    located = [Blend(weights).locate(sample) for sample in range(first, first + 200)]
    for source, weight in enumerate(weights):
        drawn = [number for owner, number in located if owner == source]
        assert abs(len(drawn) - 200 * weight / sum(weights)) <= len(weights)
        assert all(after == before + 1 for before, after in pairwise(drawn))


def test_each_epoch_holds_every_window_once_in_a_new_order_that_only_the_seed_decides():
    np.arange(401, dtype=np.uint16).tofile("numbers.bin")
    options = "--data numbers.bin -q 4 --split 1,0"
    training = samples(options)
    first, second = ([training.window(n)[0] for n in range(start, start + 100)] for start in (0, 100))
    assert sorted(first) == sorted(second) == list(range(0, 400, 4))
    assert first != second
    sharded = samples(f"{options} -g 4 -m 2 -b 5 --accum 2 --backend fsdp")
    assert [*sharded.share(0, 0)[..., 0].flat, *sharded.share(0, 1)[..., 0].flat] == first[:20]
    assert [samples(f"{options} --seed 1").window(n)[0] for n in range(5)] != first[:5]
    assert "2 epochs" in call("run --dry-run -s 50", options).out


def test_sources_are_blended_by_weight_and_validation_is_held_out():
    for name, token in (("a", 1), ("b", 2)):
        np.repeat(np.array([token, token + 10], np.uint16), [900, 100]).tofile(f"{name}.bin")
    options = "--data a.bin:3 --data b.bin:1 -q 8 --split 9,1"
    training, validation = samples(options), samples(options, "validation")
    assert Counter(training.window(n).max() for n in range(400)) == {1: 300, 2: 100}
    assert {validation.window(n).min() for n in range(40)} == {11, 12}
    assert "has none" in refusal("--data a.bin:3 --data b.bin")


@pytest.mark.parametrize(
    "ending", ["", "/books", "/books_text_document", "/books_text_document.bin", "/books_text_document.idx"]
)
def test_token_files_are_found_by_folder_prefix_or_either_file(ending):
    prepare()
    job = dry_run("-q 16 --data", f"corpus{ending}")["job"]
    assert (job["vocab"], job["tokenizer"]) == (256, "bytes")


@pytest.mark.wide
def test_a_presets_tokenizer_gives_way_to_the_datas():
    prepare()
    assert dry_run("--preset ds-gpt2-test -q 16 --data corpus")["job"]["tokenizer"] == "bytes"
    # A dry run downloads nothing.
    load_tokenizer("gpt2")
    assert dry_run("--preset ds-gpt2-test -q 16 --data text.txt")["job"]["vocab"] == 50257


def test_an_ambiguous_or_wrong_path_lists_what_was_found():
    prepare()
    prepare("corpus/code")
    assert "books_text_document, code" in refusal("--data corpus")
    assert "code.bin" in refusal("--data corpus/cod")
    assert "gptlaunch prepare" in refusal("--data .")


def test_a_nanogpt_folder_validates_on_val_bin_and_its_pickle_is_never_opened():
    Path("nano").mkdir()
    np.full(100, 5, np.uint16).tofile("nano/train.bin")
    np.full(100, 6, np.uint16).tofile("nano/val.bin")
    os.mkfifo("nano/meta.pkl")
    assert set(samples("--data nano -q 8", "validation").window(0)) == {6}
    assert dry_run("--data nano -q 8")["job"]["vocab"] == 50257


@pytest.mark.wide
def test_text_read_directly_gives_the_tokens_that_prepare_gives():
    prepare(tokenizer="gpt2")
    direct, ready = samples("--data text.txt --tokenizer gpt2 -q 16"), samples("--data corpus -q 16")
    assert all(np.array_equal(direct.window(n), ready.window(n)) for n in range(10))
    assert "was prepared with the tokenizer" in refusal("--data corpus --tokenizer bytes -q 16")


@pytest.mark.parametrize("layout", ["", "-g 4 -m 4"])
def test_a_token_beyond_the_vocabulary_is_refused_with_the_id_and_the_limit(layout):
    np.array([1] * 99 + [301], np.uint16).tofile("a.bin")
    assert "token id 301, and --vocab 300 allows ids up to 299" in refusal("--data a.bin --vocab 300 -q 8", layout)


def test_a_stray_token_that_the_check_missed_stops_the_worker():
    np.ones(100, np.uint16).tofile("a.bin")
    training = samples("--data a.bin --vocab 300 -q 8")
    np.memmap("a.bin", np.uint16, "r+")[:] = 301
    with pytest.raises(Failure, match="token id 301"):
        training.window(0)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda: os.truncate("a.bin", 100), "a.bin is cut short"),
        (lambda: os.truncate("a.idx", 40), "a.idx is cut short"),
        (lambda: os.remove("a.idx"), "a.idx is missing"),
        (lambda: os.remove("a.bin"), "a.bin is missing"),
        (lambda: Path("a.idx").write_bytes(b"TNTIDX\0\0" + bytes(64)), "old TNTIDX"),
    ],
)
def test_damaged_token_files_are_refused(damage, expected):
    prepare("a")
    damage()
    assert expected in refusal("--data a -q 8")


def test_int32_tokens_without_their_index_are_not_misread():
    np.arange(100, 900, dtype=np.int32).tofile("a.bin")
    assert "int32" in refusal("--data a.bin -q 8")
