"""The forms in which a corpus comes. The libraries that people use write them here too."""

import bz2
import csv
import gzip
import json
import lzma
import os
import re
import subprocess
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from launcher.data.corpus import Corpus, delimited, json_records, records
from launcher.data.tokenizer import load_tokenizer
from launcher.data.tokens.megatron import open_token_file
from tests.support.commands import call, real, refusal

TEXTS = [
    'She said, "one;\ttwo".\nThen | left.',
    "Grüße, 世界 🙂",
    "NA",
    "007",
    "  spaces kept ",
    "a lone \r return\n\n",
    "long " * 40_000,
]
ROWS = [{"id": number, "text": text, "meta": {"text": "nested"}} for number, text in enumerate(TEXTS)]
LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS).encode()
TABLE = pa.Table.from_pylist(ROWS)
FRAME = pd.DataFrame(ROWS)
PREPARE = "prepare --tokenizer bytes --overwrite --out"


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def written(content):
    return lambda path: Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def as_parquet(table, **options):
    return lambda path: parquet.write_table(table, path, **options)


def as_csv(**options):
    return lambda path: FRAME.to_csv(path, **{"index": False, "lineterminator": "\r\n", **options})


def in_two_streams(compress):
    return written(compress(LINES[:99]) + compress(LINES[99:]))


def as_hub_folder(path):
    Path(path, "data").mkdir(parents=True)
    Path(path, "README.md").write_text("# A dataset")
    Path(path, "figure.png").write_bytes(b"\x89PNG\0")
    Path(path, "dataset_infos.json").write_text("{}")
    parquet.write_table(TABLE[:3], f"{path}/data/train-00000-of-00002.parquet")
    parquet.write_table(TABLE[3:], f"{path}/data/train-00001-of-00002.parquet")
    parquet.write_table(TABLE[:1], f"{path}/data/test-00000-of-00001.parquet")


def as_mapped_dataset(path):
    datasets.Dataset.from_list(ROWS).save_to_disk(path, num_shards=2)
    datasets.load_from_disk(path).map(lambda row: {"text": "a cached copy"})
    assert list(Path(path).glob("cache-*.arrow"))


def as_dataset_dict(path):
    splits = {"test": ROWS[:1], "train": ROWS, "validation": ROWS[:2]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(path)


def typed(kind):
    return pa.table({"text": pa.array(TEXTS).cast(kind)})


FORMS = {
    "a.jsonl.zst": in_two_streams(zstd),
    "pzstd.jsonl.zst": written(b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd(LINES)),
    "a.jsonl.xz": in_two_streams(lzma.compress),
    "a.jsonl.bz2": in_two_streams(bz2.compress),
    "a.jsonl.gz": in_two_streams(gzip.compress),
    "unpacked.jsonl.gz": written(LINES),
    "capitals.jsonl": written(LINES.replace(b'"text"', b'"Text"')),
    "array.json": written(json.dumps(ROWS, indent=2)),
    "array.json.zst": written(zstd(json.dumps(ROWS, ensure_ascii=False).encode("utf-16"))),
    "strings.json": written(json.dumps(TEXTS)),
    "pandas.jsonl": lambda path: FRAME.to_json(path, orient="records"),
    "a.csv": as_csv(),
    "index.csv.gz": as_csv(index=True, quoting=csv.QUOTE_ALL),
    "excel.CSV": as_csv(sep=";", encoding="utf-8-sig", header=["ID", " TEXT", "Meta"]),
    "one.csv": as_csv(columns=["text"]),
    "a.tsv": as_csv(sep="\t", encoding="utf-16"),
    "a.parquet": as_parquet(TABLE, row_group_size=2, compression="zstd", write_page_index=True),
    "a.parquet.gzip": as_parquet(TABLE.rename_columns(["id", "TEXT", "meta"]), compression="gzip"),
    "bytes.parquet": as_parquet(typed(pa.binary())),
    "categories.parquet": as_parquet(pa.table({"text": pa.array(TEXTS).dictionary_encode()})),
    "a.feather": lambda path: FRAME.to_feather(path),
    "saved": as_mapped_dataset,
    "splits": as_dataset_dict,
    "hub": as_hub_folder,
}


def token_files(*inputs, **options):
    result = (real if options else call)(PREPARE, "tokens", *inputs, **options)
    assert result.code == 0, result.err
    return written_files()


def written_files():
    notes = json.loads(Path("tokens.gptlaunch.json").read_text())
    del notes["inputs"]
    return [*(Path(f"tokens.{suffix}").read_bytes() for suffix in ("bin", "idx", "tokenizer.json")), notes]


def documents():
    return bytes(open_token_file(Path("tokens")).map().tolist()).decode("latin-1").split("\xff")[:-1]


@pytest.fixture
def expected():
    Path("plain.jsonl").write_bytes(LINES)
    files = token_files("plain.jsonl")
    assert documents() == [text.encode().decode("latin-1") for text in TEXTS]
    return files


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_token_files(name, expected):
    FORMS[name](name)
    assert token_files(name) == expected


@pytest.mark.parametrize("name", ["a.jsonl.zst", "array.json", "a.csv", "a.parquet"])
def test_standard_input_is_told_by_its_content(name, expected):
    FORMS[name](name)
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, subprocess.Popen(["cat", name], stdout=writing):
        os.close(writing)
        assert token_files("-", stdin=pipe) == expected


def test_a_pattern_is_expanded_as_a_shell_would(expected):
    as_hub_folder("set [1]")
    assert token_files(Path("set [1]/**/train-*.parquet")) == expected
    assert "No file matches" in refusal(Path("set [1]/*.arrow"), "--out none", command="prepare")


def test_test_data_is_never_mixed_in_without_a_word():
    as_hub_folder("hub")
    said = call(PREPARE, "tokens hub").err
    assert "Left out 1 file of validation or test data, such as hub/data/test-00000-of-00001.parquet" in said
    assert "README.md, dataset_infos.json, figure.png" in said
    assert "is mixed with the rest" in call(PREPARE, "tokens hub/data/*.parquet").err
    assert "1 file twice" in call(PREPARE, "tokens hub hub/data/train-00000-*").err
    assert call(PREPARE, "tokens hub/data/test-*").err == ""
    assert len(documents()) == 1


def test_a_folder_of_plain_text_keeps_its_readme_and_its_tests():
    Path("code/test").mkdir(parents=True)
    for name in ("README.md", "main.py", "test/test_main.py"):
        Path("code", name).write_text(name)
    assert call(PREPARE, "tokens code").err == ""
    assert documents() == ["README.md", "main.py", "test/test_main.py"]


def cut(form, end):
    def write(path):
        FORMS[form](path)
        Path(path).write_bytes(Path(path).read_bytes()[:end])

    return write


def with_a_flipped_page(path):
    parquet.write_table(TABLE, path, compression="none", write_page_checksum=True, write_statistics=False)
    Path(path).write_bytes(Path(path).read_bytes().replace(b"spaces kept", b"spaces KEPT"))


def without_a_shard(path):
    datasets.Dataset.from_list(ROWS).save_to_disk(path, num_shards=2)
    os.remove(f"{path}/data-00001-of-00002.arrow")


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


def joined(write):
    def write_twice(path):
        write(TABLE, path)
        Path(path).write_bytes(2 * Path(path).read_bytes())

    return write_twice


def as_unclosed_stream(path):
    write_stream(TABLE, path)
    os.truncate(path, os.path.getsize(path) - 8)


CHAT = [{"messages": [{"role": "user", "content": "Hello"}]}]
BAD = {
    "cut.jsonl.zst": (cut("a.jsonl.zst", -9), "is cut short or damaged"),
    "cut.jsonl.xz": (cut("a.jsonl.xz", -9), "is cut short or damaged"),
    "cut.jsonl.bz2": (cut("a.jsonl.bz2", -9), "is cut short or damaged"),
    "second.jsonl.bz2": (written(bz2.compress(LINES) + b"BZ?" + os.urandom(99_999)), "is cut short or damaged"),
    "cut.parquet": (cut("a.parquet", -9), "is cut short or damaged"),
    "empty.parquet": (written(""), "is cut short or damaged"),
    "flipped.parquet": (with_a_flipped_page, "is cut short or damaged"),
    "cut.feather": (cut("a.feather", 900), "is cut short or damaged"),
    "cut.json": (cut("array.json", -999), "record 7: the JSON array is cut short"),
    "cut.csv": (written('id,text\n1,one\n2,"tw\no'), "line 3: the table is cut short"),
    "partial": (without_a_shard, "data-00001-of-00002.arrow is missing"),
    "small.jsonl.bz2": (written(bz2.compress(LINES) + b"BZ?" + bytes(99)), "is cut short or damaged"),
    "padded.jsonl.xz": (written(lzma.compress(LINES) + bytes(4) + lzma.compress(LINES)), "is cut short or damaged"),
    "unclosed.arrow": (as_unclosed_stream, "on closing a stream"),
    "joined.parquet": (joined(parquet.write_table), "several files end to end"),
    "joined.arrow": (joined(write_stream), "several files end to end"),
    "joined.feather": (joined(feather.write_feather), "several files end to end"),
    "columns.json": (FRAME.to_json, 'orient="records"'),
    "deep.json": (written("[" * 200_000), "nested too deeply"),
    "two.json": (written('["one"]\n["two"]'), "more follows its end"),
    "merged.tsv": (written('id\ttext\n1\t"One\n2\ttwo\n3\tthree"\n'), "--unquoted"),
    "named.parquet": (as_parquet(TABLE.rename_columns(["id", "body", "meta"])), "--field body"),
    "named.csv": (written("id;body\n1;Some words\n"), "no 'text' column among ['id', 'body']"),
    "title.csv": (written("An export,\n\nid,text\n1,one\n"), "Remove those above it"),
    "twice.csv": (written("Text,TEXT\na,b\n"), "could each be the text"),
    "numbers.parquet": (as_parquet(pa.table({"text": [1]})), "holds 'int64', not text"),
    "chat.jsonl": (written(json.dumps(CHAT[0])), "examples/trl_lora_chat.py"),
    "chat.json": (written(json.dumps(CHAT)), "examples/trl_lora_chat.py"),
    "chat.parquet": (as_parquet(pa.Table.from_pylist(CHAT)), "examples/trl_lora_chat.py"),
    "bomb.txt.zst": (lambda path: written(zstd(bytes(2**28).replace(b"\0", b" ")))(path), "500 times its size"),
    "bomb.parquet": (lambda path: as_parquet(pa.table({"text": ["a " * 2**16] * 400}))(path), "500 times its size"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_and_changes_nothing_even_with_skip_bad(name, expected):
    write, message = BAD[name]
    write(name)
    before = sorted(os.listdir())
    said = refusal("plain.jsonl", name, "--out tokens --overwrite --tokenizer bytes --skip-bad", command="prepare")
    assert message in said
    assert name in said
    assert written_files() == expected
    assert sorted(os.listdir()) == before


SPOILT = {
    "a.parquet": (as_parquet(pa.table({"text": ["one", None, "two"]})), "a.parquet, row 2: 'text' is null"),
    "b.parquet": (as_parquet(pa.table({"text": [b"one", b"caf\xe9", b"two"]})), "row 2: not valid UTF-8"),
    "a.jsonl": (written('{"text": "one"}\n{"text": "cu\n{"text": "two"}'), "line 2: not JSON"),
    "b.jsonl": (written('{"text": "one"}\n{"id": 2}\n{"text": "two"}'), "line 2: no 'text' field"),
    "c.jsonl": (written('{"text": "one"}\n{"text": {"0": "x"}}\n{"text": "two"}'), "line 2: 'text' is {'0'"),
    "a.json": (written('[{"text": "one"}, null, {"text": "two"}]'), "record 2: a JSON null"),
    "b.json": (written('[{"text": "one", "x": NaN}, "\\ud83d", "two"]'), "record 2: not valid"),
    "a.csv": (written("sep=,\nid,text\n1,one\n  \n2,well, well\n,\n3,two\n"), "line 5: 3 values for 2 columns"),
    "b.csv": (written(b"id,text\n1,one\n2,caf\xe9\nid,text\n3,two\n"), "line 3: not valid UTF-8"),
}


@pytest.mark.parametrize("name", SPOILT)
def test_a_bad_record_is_refused_by_its_place_or_skipped_and_reported(name):
    write, message = SPOILT[name]
    write(name)
    assert message in refusal(name, "--out tokens --tokenizer bytes", command="prepare")
    assert message in refusal("--data", name)
    result = call(PREPARE, "tokens --skip-bad --json", name).json
    assert documents() == ["one", "two"]
    assert result["skipped"] == 1
    assert message in result["warnings"][0]


def test_skip_bad_leaves_out_a_whole_file_that_is_not_text():
    Path("books").mkdir()
    for name, content in {"a.txt": b"one", "b.txt": b"good " * 99_999 + b"caf\xe9", "c.png": b"\x89PNG\0"}.items():
        Path("books", name).write_bytes(content)
    assert call(PREPARE, "tokens books --skip-bad --json").json["skipped"] == 2
    assert documents() == ["one"]


def test_when_all_is_skipped_the_refusal_says_why():
    Path("a.jsonl").write_text('{"body": "one"}\n')
    assert "--field body" in refusal("a.jsonl --out tokens --tokenizer bytes --skip-bad", command="prepare")


def test_a_table_of_any_name_is_read_as_one_when_its_field_is_named():
    Path("export.txt").write_text("id\tbody\n1\tone\n2\ttwo\n", encoding="utf-16")
    token_files("export.txt --field Body")
    assert documents() == ["one", "two"]


def test_a_tsv_without_quoting_keeps_its_quotes():
    Path("a.tsv").write_text('id\ttext\n1\t"Hello," he said.\n2\t"two\n')
    assert "--unquoted" in refusal("a.tsv --out tokens --tokenizer bytes", command="prepare")
    token_files("a.tsv --unquoted")
    assert documents() == ['"Hello," he said.', '"two']


@pytest.mark.parametrize(("name", "text"), [("a.txt", "BZh is how it begins"), ("a.md", '[{"a": 1}] is JSON')])
def test_text_that_only_begins_like_something_else_is_text(name, text):
    Path(name).write_text(text)
    token_files(name)
    assert documents() == [text]


@pytest.mark.parametrize("window", range(1, 9))
def test_an_array_reads_the_same_wherever_its_window_ends(window, monkeypatch):
    monkeypatch.setattr(json_records, "_WINDOW_CHARS", window)
    Path("a.json").write_text(' [ {"x": [-1.5e3, true, -Infinity], "text": "\\u0041\\\\"} , "two"\n]\n')
    token_files("a.json")
    assert documents() == ["A\\", "two"]


@pytest.mark.parametrize("wrapping", ["%s", "[%s]"])
def test_a_record_may_be_nested_as_deeply_as_the_manual_says(wrapping):
    Path("a.json").write_text(wrapping % ('{"text": "deep", "x": ' + "[" * 499 + "]" * 499 + "}"))
    token_files("a.json")
    assert documents() == ["deep"]


@pytest.mark.parametrize("name", ["array.json", "a.csv", "a.jsonl.gz"])
def test_a_record_has_a_limit(name, monkeypatch):
    for module in (delimited, json_records, records):
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", 100_000)
    FORMS[name](name)
    assert "longer than the limit" in refusal(name, "--out tokens --tokenizer bytes", command="prepare")


@pytest.mark.parametrize("name", ["a.parquet", "saved", "a.jsonl.xz"])
def test_progress_ends_at_the_inputs_size(name):
    FORMS[name](name)
    corpus = Corpus([Path(name)])
    seen = [corpus.bytes_read for _ in corpus.documents()]
    assert seen == sorted(seen)
    assert 0 < seen[-1] <= corpus.bytes_read == corpus.total_bytes


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.zst", "a.csv"])
def test_a_dry_run_counts_a_files_text_and_not_its_bytes(name):
    FORMS[name](name)
    tokens = sum(len(text.encode()) + 1 for text in TEXTS)
    assert f"{tokens:,} training tokens" in call("run --dry-run --split 1,0 --data", name).out


@pytest.mark.wide
def test_a_dry_run_tokenizes_only_a_short_text():
    load_tokenizer("gpt2")
    for words, expected in ((999, "1,000 training tokens"), (99_999, "499,996 bytes of training text")):
        Path("a.txt").write_text(" word" * words)
        assert expected in call("run --dry-run --tokenizer gpt2 --data a.txt --split 1,0 -q 16").out


def test_a_dry_run_estimates_a_long_text_from_its_beginning():
    texts = [f"{number} " * 999 for number in range(1000, 3000)]
    parquet.write_table(pa.table({"text": texts}), "a.parquet")
    said = re.search(r"about ([\d,]+) bytes of training text", call("run --dry-run --split 1,0 --data a.parquet").out)
    assert int(said[1].replace(",", "")) == pytest.approx(sum(map(len, texts)), rel=0.01)
