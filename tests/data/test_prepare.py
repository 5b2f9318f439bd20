import gzip
import json
import os
import resource
import struct
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, trainers

from launcher.data.builtin import builtin_text
from launcher.data.tokenizer import load_tokenizer
from launcher.data.tokens.megatron import open_token_file
from tests.support.commands import call, real, refusal

DOCUMENTS = ["First line\nsecond line", "Grüße, 世界 🙂", "x"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)


def prepared(name, content, options="--tokenizer bytes"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    result = call("prepare --overwrite --out tokens", name, options)
    assert result.code == 0, result.err
    return open_token_file(Path("tokens")).map().tolist()


@pytest.mark.wide
def test_the_files_are_megatrons_and_each_document_ends_with_end_of_text():
    gpt2 = Tokenizer.from_pretrained("openai-community/gpt2")
    expected = [[*gpt2.encode(text).ids, 50256] for text in DOCUMENTS]
    assert prepared("corpus.jsonl", LINES, "") == [token for document in expected for token in document]
    a, b, c = map(len, expected)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 4)
    assert Path("tokens.idx").read_bytes() == header + struct.pack(
        "<3i3q4q", a, b, c, 0, 2 * a, 2 * (a + b), 0, 1, 2, 3
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl", LINES.encode("utf-16-be")),
        ("a.jsonl", LINES.replace("\n", "\r\n")),
        ("a.jsonl", LINES.replace("\\n", "\\r\\n")),
        ("a.jsonl", "\n" + LINES.replace("\n", "\n \n")),
        ("a.jsonl", LINES.rstrip()),
        ("a.json.gz", gzip.compress(LINES.encode())),
        ("shard-00", LINES),
    ],
    ids=range(9),
)
def test_a_corpus_gives_the_same_tokens_however_it_was_saved(name, content):
    assert prepared(name, content) == [byte for text in DOCUMENTS for byte in (*text.encode(), 255)]


def test_a_folder_is_read_in_order_and_what_is_left_out_is_said():
    Path("books/more").mkdir(parents=True)
    for name, content in {"b.txt": "B\r\n", "a.txt": "A", "more/c.txt": "C", "empty.txt": "", ".hidden": "H"}.items():
        Path("books", name).write_text(content, encoding="utf-16" if name == "b.txt" else "utf-8", newline="")
    result = call("prepare books --out tokens --tokenizer bytes --json").json
    assert bytes(open_token_file(Path("tokens")).map().tolist()) == b"A\xffB\n\xffC\xff"
    assert (result["documents"], result["empty_documents"], len(result["warnings"])) == (3, 1, 2)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.jsonl",
            LINES.replace('"text"', '"content"'),
            "line 1: no 'text' field among ['id', 'content']. Give --field content to `gptlaunch prepare`",
        ),
        ("a.jsonl", LINES + '{"text": null}', "line 4: 'text' is null"),
        ("a.jsonl", LINES + '{"text": "cut', "line 4: not JSON"),
        ("a.jsonl", LINES + '{"text": "\\ud800"}', "line 4: not valid"),
        ("a.jsonl", LINES + '["a", "b"]', "line 4: a JSON list"),
        ("a.txt", "one\ntwo\ncafé".encode("latin-1"), "line 3: not valid UTF-8"),
        ("a.txt.gz", gzip.compress(builtin_text().encode())[:-900], "cut short"),
        ("a.zst", b"\x28\xb5\x2f\xfd....", "cut short or damaged"),
        ("a.png", b"\x89PNG\0\0\0\0", "not text"),
        ("a.txt", "", "no text"),
    ],
    ids=range(10),
)
def test_bad_input_names_its_line_and_leaves_earlier_files_alone(name, content, expected):
    good = prepared("good.txt", "good")
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    before = sorted(os.listdir())
    assert expected in refusal(name, "--out tokens --overwrite --tokenizer bytes", command="prepare")
    assert open_token_file(Path("tokens")).map().tolist() == good
    assert sorted(os.listdir()) == before


def test_existing_files_and_unknown_tokenizers_are_refused():
    prepared("a.txt", "text")
    assert "--overwrite" in refusal("a.txt --out tokens", command="prepare")
    assert "does not exist" in refusal("a.txt --out new --tokenizer ./absent", command="prepare")
    assert "not a Hugging Face tokenizer" in refusal("a.txt --out new --tokenizer a.txt", command="prepare")


def test_a_full_disk_fails_clearly_and_leaves_nothing():
    Path("a.txt").write_text(builtin_text())
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # noqa: E731
    result = real("prepare a.txt --out tokens --tokenizer bytes", preexec_fn=limit)
    assert result.code == 1
    assert "Cannot write tokens.bin" in result.err
    assert os.listdir() == ["a.txt"]


@pytest.mark.wide
def test_a_long_document_is_streamed_without_changing_a_token():
    text = builtin_text()
    assert prepared("a.txt", text, "")[:-1] == Tokenizer.from_pretrained("openai-community/gpt2").encode(text).ids


def test_a_tokenizer_that_prefixes_and_truncates_still_gives_the_whole_texts_tokens():
    text = " ".join(word for word in builtin_text().split() if word.isalpha())[:150_000]
    own = Tokenizer(models.BPE())
    own.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    own.train_from_iterator(
        text.split(), trainers.BpeTrainer(vocab_size=300, special_tokens=["<stop>"], show_progress=False)
    )
    expected = own.encode(text).ids
    own.enable_truncation(8)
    own.save("own.json")
    Path("a.txt").write_text(text)
    assert "--eot" in refusal("a.txt --out tokens --tokenizer own.json", command="prepare")
    assert prepared("a.txt", text, "--tokenizer own.json --eot <stop>") == [*expected, 0]


def test_a_large_vocabulary_is_stored_as_int32():
    words = {f"w{number}": number for number in range(70_000)} | {"</s>": 70_000}
    Tokenizer(models.WordLevel(words, "w0")).save("large.json")
    assert prepared("a.txt", "w69999", "--tokenizer large.json") == [69_999, 70_000]
    assert np.fromfile("tokens.bin", np.int32).tolist() == [69_999, 70_000]


def with_two_ends(folder):
    Path(folder).mkdir()
    own = Tokenizer(models.WordLevel({"word": 0, "<|endoftext|>": 1, "<|im_end|>": 2}, "word"))
    own.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')


def test_the_end_of_text_is_the_same_however_the_tokenizer_is_named():
    with_two_ends("model")
    for name in ("model", "model/tokenizer.json", "tokens.tokenizer.json"):
        assert prepared("a.txt", "word", f"--tokenizer {name}") == [0, 2]
    assert "ends with <|im_end|> (id 2)" in call("prepare a.txt --out other --tokenizer model").out


def test_sources_that_end_their_documents_differently_are_warned_of():
    with_two_ends("model")
    Path("a.jsonl").write_text('{"text": "word"}\n' * 99)
    for out, options in {"a": "", "same": "", "b": "--eot <|endoftext|>"}.items():
        assert call("prepare a.jsonl --tokenizer model --out", out, options).code == 0
    assert "<|endoftext|> (id 1) in" in call("run --dry-run -q 4 --data a --data b").err
    assert "<|endoftext|> (id 1) in" in call("run --dry-run -q 4 --data a.jsonl --tokenizer model --val-data b").err
    assert "Documents end" not in call("run --dry-run -q 4 --data a --data same").err


@pytest.mark.wide
def test_a_special_tokens_spelling_stays_text_unless_asked_otherwise():
    *text, end = prepared("a.txt", "a<|endoftext|>b", "")
    assert (Tokenizer.from_file("tokens.tokenizer.json").decode(text), end) == ("a<|endoftext|>b", 50256)
    assert 50256 not in text
    assert prepared("a.txt", "a<|endoftext|>b", "--special-tokens") == [64, 50256, 65, 50256]
    assert prepared("a.txt", "a<|endoftext|>b") == [*b"a<|endoftext|>b", 255]


def test_the_byte_tokenizer_is_a_real_one():
    library = Tokenizer.from_str(load_tokenizer("bytes").to_bytes().decode())
    for text in DOCUMENTS:
        assert library.encode(text).ids == list(text.encode())
        assert library.decode(list(text.encode())) == text


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("inputs", ["corpus", "'corpus/*'", "the shell's"])
def test_preparing_into_the_input_folder_can_be_repeated(name, inputs):
    Path("corpus").mkdir()
    Path("corpus", name).write_text('{"text": "some words"}\n')
    Path("corpus/README.md").write_text("about it")
    written = []
    for out in ("tokens", "tokens", "other"):
        named = sorted(Path("corpus").iterdir()) if inputs == "the shell's" else inputs
        result = call("prepare --tokenizer bytes --overwrite --out", f"corpus/{out}", named)
        assert result.code == 0, result.err
        written.append(Path(f"corpus/{out}.bin").read_bytes())
    assert written[0] == written[1] == written[2]
    assert "Left out 4 files that `prepare` wrote" in result.err
    assert "is what `prepare` writes" in refusal("corpus/tokens.bin --out again", command="prepare")


def test_validation_tokens_are_offered_as_such_and_a_launch_says_how_many_it_takes():
    Path("held.txt").write_text("x" * 999)
    assert "gptlaunch run --val-data val" in call("prepare held.txt --tokenizer bytes --out val").out
    shown = call("run --dry-run --val-data val --seq 16 --batch 1 --eval-steps 2").out
    assert "1,000 validation tokens, of which a validation takes 32" in shown
    assert "1 sequence =" in shown
