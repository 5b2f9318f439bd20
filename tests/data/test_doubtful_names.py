"""Files whose names leave a doubt are read as they were meant, or the doubt is named."""

import json
from pathlib import Path

import numpy as np
import pytest

from launcher.store.run.folder import RunFolder
from tests.support import token_formats as formats
from tests.support.commands import call, dry_run, refusal

TOKENS = np.arange(2000) % 200
PREPARE = "prepare --tokenizer bytes --out tokens"


def shards(*names, write=formats.megatron):
    Path("shards").mkdir(exist_ok=True)
    for name in names:
        write(f"shards/{name}", TOKENS)
    return "-q 16 --vocab 256 --data shards"


def corpus(*names):
    for name in names:
        Path("corpus", name).parent.mkdir(parents=True, exist_ok=True)
        Path("corpus", name).write_text(json.dumps({"text": name}) + "\n")
    return "corpus"


@pytest.mark.parametrize("name", ["dev-docs_000", "test_suites_000", "valid-python_01"])
def test_a_word_for_a_split_that_may_describe_the_content_is_not_acted_on(name):
    assert name in refusal(shards("web_000", name))
    assert f"{name}.bin could be" in refusal("-q 16 --vocab 256 --data 'shards/*.bin'")
    assert f"{name}.jsonl could be" in refusal(corpus("train.jsonl", f"{name}.jsonl"), command=PREPARE)


@pytest.mark.parametrize(
    "others",
    [
        ("testSet", "valset"),
        ("TestData", "validationSplit"),
        ("test_set", "devset"),
        ("validation_matched", "test_v2"),
        ("data.test", "test-00000-of-00001-869c898b519ad725"),
    ],
)
def test_held_out_files_are_known_in_any_spelling(others):
    result = call(PREPARE, corpus("trainSet.jsonl", *(f"{name}.jsonl" for name in others)), "--json")
    assert result.json["documents"] == 1
    assert "Left out 2 files of validation or test data" in result.err


def test_missing_shards_are_noticed():
    assert "one of 3 shards" in refusal(
        corpus("train-00000-of-00003.jsonl", "train-00002-of-00003.jsonl"), command=PREPARE
    )
    assert "one of 3 shards" in refusal(shards("web-00000-of-00003", "web-00002-of-00003"))
    assert "one of 3 shards" in " ".join(dry_run("-q 16 --vocab 256 --data 'shards/*.bin'")["warnings"])


def test_a_skipped_number_is_named_where_no_total_is_stated():
    assert "web_001.bin" in " ".join(dry_run(shards("web_000", "web_001", "web_003"))["warnings"])


def test_a_datasets_configurations_are_not_merged():
    folder = corpus("raw-v1/train.jsonl", "raw-v1/test.jsonl", "v1/train.jsonl")
    assert "several configurations of a dataset: raw-v1, v1" in refusal(folder, command=PREPARE)
    assert call(PREPARE, "corpus/raw-v1 --json").json["documents"] == 1


def test_a_shard_that_megatron_cannot_read_is_refused_by_name():
    Path("pretrain.py").touch()
    shards("web_000", "web_001")
    job = shards("web_002", write=formats.npy(np.uint16))
    error = refusal(job, "--script pretrain.py --script-args megatron-lm")
    assert "Megatron cannot read" in error and "web_002.npy" in error


@pytest.mark.parametrize("indent", [1, 2, "\t"])
def test_an_indented_object_is_refused_for_what_it_is(indent):
    Path("all.json").write_text(json.dumps({"data": [{"text": "a"}]}, indent=indent))
    assert "one JSON object spans several lines" in refusal("all.json", command=PREPARE)


def test_token_files_that_name_only_their_part_are_one_corpus():
    dry_run(shards("trainSet", "heldout", "testSet"), "--out run")
    (stream,) = RunFolder("run").read_job().inputs.data
    assert [Path(span.file).stem for span in stream.spans[:2]] == ["trainSet", "heldout"]


def test_a_file_in_the_training_folder_is_not_left_out_for_a_word_in_its_name():
    assert "unit-test.jsonl could be" in refusal(corpus("train/web.jsonl", "train/unit-test.jsonl"), command=PREPARE)


def test_two_versions_of_a_split_are_pointed_out():
    names = ("train-00000-of-00001.jsonl", "train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl")
    assert "may be two versions" in call(PREPARE, corpus(*names)).err
