"""Documents begin as their tokenizer begins a text, in `prepare`, in training and in `eval`."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from launcher.data.tokens.megatron import open_token_file
from tests.support.commands import call, dry_run, real, refusal
from tests.support.tiny_models import tiny_model

TEXTS = ["1 2 3", "4 5", "6 7 8 9"]
EXPECTED = [0, 4, 5, 6, 1, 0, 7, 8, 1, 0, 9, 10, 11, 12, 1]


def save_tokenizer(folder, *, by_template=True):
    vocabulary = {word: number for number, word in enumerate(["<s>", "</s>", "<unk>", *"0123456789"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    if by_template:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    Path(folder).mkdir(exist_ok=True)
    tokenizer.save(f"{folder}/tokenizer.json")
    config = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": not by_template}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))


def write_texts(copies=1):
    Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS * copies))


@pytest.mark.parametrize("by_template", [True, False])
def test_prepare_writes_the_bos_and_notes_it(by_template):
    save_tokenizer("digits", by_template=by_template)
    write_texts()
    assert "begins with <s> (id 0)" in call("prepare texts.jsonl --tokenizer ./digits --out tokens").out
    assert open_token_file(Path("tokens")).map().tolist() == EXPECTED
    assert json.loads(Path("tokens.gptlaunch.json").read_text())["begin_ids"] == [0]


def test_a_document_of_many_blocks_has_one_bos():
    save_tokenizer("digits")
    Path("long.txt").write_text("1 2 3 " * 400_000)
    assert call("prepare long.txt --tokenizer ./digits --out tokens").code == 0
    tokens = open_token_file(Path("tokens")).map()
    assert (tokens[0], (tokens == 0).sum(), len(tokens)) == (0, 1, 1_200_002)


def test_text_is_trained_on_and_judged_with_its_bos(train):
    model = tiny_model("llama")
    model.save_pretrained("base")
    save_tokenizer("base")
    write_texts(copies=20)
    run = train("--init-from base --data texts.jsonl -q 8 -s 1 --backend fsdp")
    (prepared,) = run.data.glob("*.bin")
    assert open_token_file(prepared.with_suffix("")).map()[:15].tolist() == EXPECTED
    assert call("export", run.path, "--out exported").code == 0
    assert transformers.AutoTokenizer.from_pretrained("exported")("1 2").input_ids == [0, 4, 5]

    write_texts()
    judged = call("eval base --data texts.jsonl --seq 14 --json")
    tokens = torch.tensor([EXPECTED])
    assert math.isclose(judged.json["loss"], model(tokens, labels=tokens).loss.item(), rel_tol=1e-4)


def test_a_large_vocabulary_is_not_trained_on_bytes_unless_asked():
    Path("notes.txt").write_text("some words " * 2000)
    assert "--tokenizer openai-community/gpt2" in refusal("--preset gpt2 --data notes.txt")
    assert "--tokenizer" in refusal("--preset llama3.2-1b --data notes.txt")
    assert dry_run("--preset gpt2 --data notes.txt --tokenizer bytes")["job"]["vocab"] == 50257


def test_a_gpt2_is_not_given_another_tokenizers_ids():
    shape = transformers.GPT2Config(vocab_size=300, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(shape).save_pretrained("base")
    save_tokenizer("base")
    write_texts(copies=20)
    assert call("prepare texts.jsonl --tokenizer bytes --out tokens").code == 0
    assert "Prepare it again with --tokenizer" in refusal("--init-from base --data tokens")


def test_a_text_that_spells_its_bos_gets_no_second_one():
    save_tokenizer("digits")
    Path("chats.jsonl").write_text('{"text": "<s>1"}\n{"text": "2"}\n')
    assert call("prepare chats.jsonl --tokenizer ./digits --special-tokens --out tokens").code == 0
    assert open_token_file(Path("tokens")).map().tolist() == [0, 4, 1, 0, 5, 1]


@pytest.mark.wide
def test_a_models_own_tokenizer_is_meant_before_it_is_downloaded(tmp_path):
    Path("notes.txt").write_text("some words " * 2000)
    result = real("plan --init-from openai-community/gpt2 --data notes.txt", env={"HF_HOME": str(tmp_path / "hub")})
    assert result.code == 0, result.err
