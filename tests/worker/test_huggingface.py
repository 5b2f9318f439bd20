import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from launcher.data.builtin import builtin_text
from launcher.results import export
from launcher.store.checkpoints.reader import Checkpoint
from tests.support.cluster import mounted
from tests.support.commands import TINY, call, real, refusal
from tests.support.tiny_models import first_batch, our_logits
from tests.support.training import losses

GPT2 = "openai-community/gpt2"


@torch.no_grad()
@pytest.mark.full
def test_gpt2_starts_at_hugging_faces_loss_and_comes_back_out_after_training(train, tmp_path):
    text = builtin_text()[:3000]
    Path("text.txt").write_text(text)
    options = f"--init-from {GPT2} --data text.txt -q 32 -b 2 -s 1 --lr 1e-4 --precision fp32 --eval-steps 0"
    whole, split = train(options, "--no-save --backend fsdp"), train(options, "-g 2 -m 2 --out", tmp_path / "split")
    tokens, original = first_batch(split), AutoModelForCausalLM.from_pretrained(GPT2)
    expected = original(tokens, labels=tokens).loss.item()
    assert losses(whole) + losses(split) == pytest.approx([expected] * 2, abs=1e-3)

    assert call("export split --out model").code == 0
    exported, tokenizer = AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")
    ours = our_logits(Checkpoint(split.path / "checkpoints/step-1"), tokens[:, :-1])
    torch.testing.assert_close(exported(tokens[:, :-1]).logits, ours, atol=1e-3, rtol=1e-5)
    assert exported(tokens, labels=tokens).loss < expected
    assert exported.config.n_positions == 1024
    assert tokenizer(text)["input_ids"] == AutoTokenizer.from_pretrained(GPT2)(text)["input_ids"]
    assert tokenizer.eos_token_id == 50256


def test_a_byte_model_exports_in_shards_generates_and_can_be_started_from(train, monkeypatch):
    run = train(TINY, "-s 3 -g 4 -m 2 --pp 2 --vocab 259 --out run")
    monkeypatch.setattr(export, "SHARD_BYTES", 40_000)
    assert call("export run --out model").code == 0
    assert len(list(Path("model").glob("*.safetensors"))) > 2
    model, tokenizer = AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")
    prompt = tokenizer("Grüße, dear ok", return_tensors="pt")
    assert prompt["input_ids"].tolist() == [list("Grüße, dear ok".encode())]
    ours = our_logits(Checkpoint(run.path / "checkpoints/step-3"), prompt["input_ids"])
    torch.testing.assert_close(model(**prompt).logits, ours)
    assert tokenizer.decode(model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=2)[0]).startswith(
        "The"
    )
    assert losses(train("--init-from model -s 2")) == losses(train("--init-from run -s 2"))
    assert "nothing is ever overwritten" in refusal("run --out model", command="export")


def test_an_export_that_reads_back_wrong_fails_and_leaves_nothing(train, monkeypatch):
    train(TINY, "-s 1 --out run")
    monkeypatch.setattr(export.model_folder, "to_theirs", lambda model, spec, tensor: tensor)
    result = call("export run --out model")
    assert result.code == 1
    assert "qkv.weight" in result.err
    assert os.listdir() == ["run"]


def test_a_model_that_is_not_our_gpt2_is_refused():
    GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=300, n_positions=16)).save_pretrained("model")
    assert "--seq 16" in refusal("--init-from model -q 32")
    assert "have 8" in refusal("--init-from model -h 16")
    config = json.loads(Path("model/config.json").read_text())
    for change, expected in [
        ({"model_type": "gemma"}, "--script"),
        ({"activation_function": "relu"}, "relu"),
        ({"n_layer": 2}, "is missing"),
    ]:
        Path("model/config.json").write_text(json.dumps(config | change))
        assert expected in refusal("--init-from model")
    os.truncate("model/model.safetensors", 3000)
    assert "damaged" in refusal("--init-from model")
    os.rename("model/model.safetensors", "model/pytorch_model.bin")
    assert "Pickled weights are never loaded" in refusal("--init-from model")


@pytest.mark.wide
def test_an_export_fills_the_working_folder_or_a_mount_point(train, monkeypatch):
    run = train(TINY, "-s 1 --out run")
    Path("here/.gptlaunch-export-killed").mkdir(parents=True)
    monkeypatch.chdir("here")
    assert call("export --out .", run.path).code == 0
    assert Path("config.json").exists()
    with mounted("../volume", "4m") as volume:
        (volume / "lost+found").mkdir()
        assert call("export --out", volume, run.path).code == 0
        assert (volume / "model.safetensors").read_bytes() == Path("model.safetensors").read_bytes()


def test_a_live_run_does_not_prune_the_checkpoint_that_is_being_exported(train, monkeypatch):
    train(TINY, "-s 1 --keep 1 --out run")
    write_shard = export._write_shard

    def after_more_training(*arguments):
        train("--resume run -s 3 --save-every 1")
        write_shard(*arguments)

    monkeypatch.setattr(export, "_write_shard", after_more_training)
    assert call("export run --out model --json").json["step"] == 1


@pytest.mark.wide
def test_the_shape_of_a_model_that_is_not_downloaded_is_fetched_or_refused_but_never_made_up():
    empty_cache = {"HF_HUB_CACHE": str(Path("cache").absolute())}
    assert "is not known" in real(f"run --dry-run --init-from {GPT2} --out run", env=empty_cache).err
    assert "is not known" in real("run --dry-run --tokenizer google-t5/t5-small", env=empty_cache).err
    assert not Path("run").exists()
    for command in ("run --dry-run --preset gpt2", "plan --preset gpt2", "plan"):
        env = empty_cache | {"HF_HUB_OFFLINE": str("--preset" in command)}
        assert real(command, "--json --init-from", GPT2, env=env).json["job"]["parameters"] == 124_439_808
    assert "needs the tokenizer of" in real(f"run --dry-run --init-from {GPT2} --out run", env=empty_cache).err
    assert not list(Path("cache").rglob("*.safetensors"))
