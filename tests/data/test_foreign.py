"""Files that would pass for tokens or text, and are neither."""

import gzip
import io
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from tests.support.commands import call, refusal

TOKENS = np.random.default_rng(0).integers(300, 50_000, 4000).astype(np.uint16)
SMALL_TOKENS = TOKENS % 65
TABLE = b'id,text\n1,"one, two"\n2,three\n'


def as_npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def llm_c(magic, tokens):
    return struct.pack("<256i", magic, 1, len(tokens), *[0] * 253) + tokens.tobytes()


FILES = {
    "fineweb_train_000001.bin": (llm_c(20240520, TOKENS), "tail -c +1025"),
    "llama_train_000001.bin": (llm_c(20240801, TOKENS.astype(np.uint32)), "llm.c shard of 32-bit"),
    "00000.ds": (TOKENS.tobytes(), "datatrove"),
    "shard.npy": (as_npy(TOKENS), "NumPy"),
    "renamed.bin": (as_npy(TOKENS), "NumPy"),
    "part-0.npy": (SMALL_TOKENS.tobytes(), "OLMo"),
    "train.parquet": (b"PAR1\x15\x04" + TOKENS.tobytes(), "Parquet"),
    "data.arrow": (b"\xff\xff\xff\xff\x78\x01\0\0\x10\0\0\0" + TOKENS.tobytes(), "Arrow"),
    "tokens.safetensors": (save({"tokens": TOKENS}), "safetensors"),
    "pytorch.bin": (b"PK\x03\x04" + TOKENS.tobytes(), "zip"),
    "web.jsonl.zst": (b"\x28\xb5\x2f\xfd" + TOKENS.tobytes(), "zstd"),
    "pointer.bin": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n" * 20, "git lfs pull"),
    "characters.dat": (SMALL_TOKENS.tobytes(), "is not text"),
    "words.tok": (TOKENS.tobytes(), "is not text"),
    "book.bin": (b"Once upon a time. " * 99, "holds text"),
    "rows.csv": (TABLE, "CSV"),
    "rows.TSV.gz": (gzip.compress(TABLE), "TSV"),
}


@pytest.mark.parametrize("name", FILES)
def test_it_is_refused_by_name_also_in_a_dry_run(name):
    content, expected = FILES[name]
    Path(name).write_bytes(content)
    assert expected in refusal("-q 8 --data", name)


@pytest.mark.parametrize("name", ["fineweb_train_000001.bin", "00000.ds", "train.parquet"])
def test_a_folder_of_them_is_refused_by_name_too(name):
    content, expected = FILES[name]
    Path("shards").mkdir()
    for copy in (name, f"z{name}"):
        Path("shards", copy).write_bytes(content)
    assert expected in refusal("-q 8 --data shards")


def test_the_advice_for_an_llm_c_shard_gives_its_tokens():
    Path("tokens.bin").write_bytes(FILES["fineweb_train_000001.bin"][0][1025 - 1 :])
    assert "4,000 training tokens" in call("run --dry-run -q 8 --split 1,0 --data tokens.bin").out


@pytest.mark.parametrize(
    ("name", "options"), [("c.csv", "--field text"), ("c.csv", ""), ("export.txt", "--field text")]
)
def test_a_table_is_not_prepared_as_one_document(name, options):
    Path(name).write_bytes(TABLE)
    assert "JSON Lines" in refusal(name, "--tokenizer bytes --out tokens", options, command="prepare")


def test_a_field_that_no_input_has_is_warned_of():
    Path("book.txt").write_text("text, they said,\nis all there is.")
    assert "--field has no effect" in call("prepare book.txt --field text --tokenizer bytes --out tokens").err


SENTENCE_IDS = [40, 1816, 284, 262, 1910, 290, 5839, 617, 8509] * 500


@pytest.mark.parametrize(
    "content",
    [struct.pack("<4500H", *SENTENCE_IDS), struct.pack("<4500i", *SENTENCE_IDS), b"a\0" + b"plain text. " * 500],
    ids=["uint16", "int32", "one NUL"],
)
def test_what_only_begins_like_utf_16_is_not_taken_for_text(content):
    Path("corpus.dat").write_bytes(content)
    assert "is not text" in refusal("corpus.dat --tokenizer bytes --out tokens", command="prepare")
