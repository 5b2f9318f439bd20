"""Models of the Llama kind from Hugging Face's format, through training, and back."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from launcher.data.builtin import builtin_text
from launcher.store.checkpoints.reader import Checkpoint
from launcher.worker.checkpointing import start_weights
from tests.support.commands import TINY, call, dry_run, real, refusal
from tests.support.tiny_models import EAGER, MIXTURE_VARIETIES, VARIETIES, first_batch, job_for, our_logits, tiny_model
from tests.support.training import losses

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_STEP = "-q 24 -b 2 -s 1 --lr 1e-4 --precision fp32 --eval-steps 0 --backend fsdp"


@pytest.mark.full
@torch.no_grad()
def test_smollm_starts_at_hugging_faces_loss_learns_and_comes_back_out(train):
    Path("text.txt").write_text(builtin_text()[:3000])
    run = train("--init-from", SMOLLM, ONE_STEP, "--data text.txt -m 3 -g 3 --out run")
    tokens, original = first_batch(run), AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    expected = original(tokens, labels=tokens).loss.item()
    assert losses(run) == pytest.approx([expected], abs=1e-3)

    assert call("export run --out model").code == 0
    exported, tokenizer = AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")
    ours = our_logits(Checkpoint(run.path / "checkpoints/step-1"), tokens[:, :-1])
    torch.testing.assert_close(exported(tokens[:, :-1]).logits, ours, atol=1e-3, rtol=1e-5)
    assert exported(tokens, labels=tokens).loss < expected
    chat = [{"role": "user", "content": "Hello, 123"}]
    assert tokenizer.apply_chat_template(chat) == AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(chat)
    prompt = tokenizer("The sea is", return_tensors="pt")
    theirs = tokenizer.decode(exported.generate(**prompt, max_new_tokens=8, do_sample=False)[0])
    assert "The sea is" + call("generate run --prompt 'The sea is' --max-tokens 8 --json").json["text"] == theirs


@pytest.mark.wide
@pytest.mark.parametrize("variety", VARIETIES | MIXTURE_VARIETIES)
@torch.no_grad()
def test_a_model_comes_out_as_the_family_that_went_in(train, variety):
    original = tiny_model(variety)
    original.save_pretrained("base", max_shard_size="60KB")
    run = train("--init-from base", ONE_STEP, "--out run")
    tokens = first_batch(run)
    logits = original(tokens[:, :-1]).logits.flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()).item()
    assert losses(run) == pytest.approx([expected], abs=1e-5)
    assert call("export run --out model").code == 0
    exported = AutoModelForCausalLM.from_pretrained("model", **EAGER)
    assert type(exported) is type(original)
    ours = our_logits(Checkpoint(run.path / "checkpoints/step-1"), tokens[:, :-1])
    torch.testing.assert_close(exported(tokens[:, :-1]).logits, ours, atol=2e-5, rtol=1e-5)


def test_a_cached_model_in_shards_loads_without_the_hub():
    repository = Path("cache/models--team--tiny")
    tiny_model(next(iter(VARIETIES))).save_pretrained(repository / "snapshots" / ("a" * 40), max_shard_size="60KB")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    env = {"HF_HUB_CACHE": str(Path("cache").absolute()), "HF_HUB_OFFLINE": "1"}
    result = real("doctor --json --init-from team/tiny", ONE_STEP, env=env)
    assert result.code == 0, result.err
    assert not any("not fully downloaded" in warning for warning in result.json["warnings"])


@pytest.fixture
def chat_model(train):
    """A folder with a tokenizer, a chat template and a generation config."""
    train(TINY, "-s 1 --out bytes")
    call("export bytes --out tokenizer")
    tokenizer, model = AutoTokenizer.from_pretrained("tokenizer"), tiny_model("mistral-v3").to(torch.bfloat16)
    tokenizer.chat_template = "{% for message in messages %}<{{ message.content }}>{% endfor %}"
    model.generation_config = GenerationConfig(do_sample=True, top_p=0.5, eos_token_id=[255, 0])
    tokenizer.save_pretrained("base")
    model.save_pretrained("base")
    return tokenizer, model


def test_what_came_with_a_model_outlives_its_folder_and_its_first_run(train, chat_model):
    train("--init-from base", ONE_STEP, "-m 3 -g 3 --out first")
    shutil.rmtree("base")
    train("--resume first -s 2 -m 1 -g 1 --out second")
    train("--init-from second", ONE_STEP, "--out third")
    shutil.move("third/checkpoints/step-1", "step-1")
    assert call("export step-1 --out model --dtype bf16").code == 0
    exported = AutoModelForCausalLM.from_pretrained("model")
    assert (exported.config.model_type, exported.dtype) == ("mistral", torch.bfloat16)
    assert (exported.generation_config.top_p, exported.generation_config.eos_token_id) == (0.5, [255, 0])
    assert AutoTokenizer.from_pretrained("model").chat_template == chat_model[0].chat_template
    saved = Checkpoint(Path("step-1")).read("norm.weight", 0, 48)
    assert torch.equal(exported.model.norm.weight, torch.from_numpy(saved).bfloat16())


def test_eval_and_generate_give_what_transformers_gives(chat_model):
    tokenizer, model = chat_model[0], AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    Path("text.txt").write_text("Twenty-three bytes here")
    tokens = torch.tensor([[*b"Twenty-three bytes here", 255]])
    first, second = (model(part, labels=part).loss.item() for part in (tokens[:, :17], tokens[:, 16:]))
    found = call("eval base --data text.txt --seq 16 --json").json
    assert (found["tokens"], found["loss"]) == (23, pytest.approx((16 * first + 7 * second) / 23, abs=1e-5))
    assert call("eval base --data text.txt --max-tokens 16 --json").json["loss"] == pytest.approx(first, abs=1e-5)

    prompt = tokenizer("<Hi>", return_tensors="pt")
    added = model.generate(**prompt, max_new_tokens=9, do_sample=False)[0, 4:]
    expected = tokenizer.decode(added, skip_special_tokens=True)
    assert call("generate base --prompt Hi --chat --max-tokens 9 --json").json["text"] == expected
    sampled = [call(f"generate base --prompt Hi --temperature 2 --seed {seed} --json").json for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert "--max-tokens 254" in refusal("base --prompt Hi --max-tokens 300", command="generate")
    assert "--seq 256" in refusal("base --data text.txt --seq 300", command="eval")
    assert "no chat template" in refusal("bytes --prompt Hi --chat", command="generate")
    assert call("eval bytes --data text.txt --json").json["seq"] == 16


@pytest.mark.wide
def test_token_files_of_another_tokenizer_are_refused(chat_model):
    Path("text.txt").write_text(builtin_text()[:3000])
    assert call("prepare text.txt --out other --tokenizer openai-community/gpt2").code == 0
    for options in ("", "--tokenizer openai-community/gpt2"):
        error = refusal("--init-from base --data other -q 16", options)
        assert "Prepare it again with --tokenizer" in error
        assert "give --tokenizer" not in error
        assert "--vocab" not in error
    assert "Prepare it again with --tokenizer" in refusal("base --data other", command="eval")


def test_token_files_without_a_tokenizer_and_a_broken_companion_get_warnings(chat_model):
    torch.arange(5000).remainder(250).numpy().astype("uint16").tofile("foreign.bin")
    Path("base/generation_config.json").write_text("")
    warnings = " ".join(dry_run("--init-from base --data foreign.bin -q 16")["warnings"])
    assert "do not name their tokenizer" in warnings
    assert "an export will lack it" in warnings
    confirmed = dry_run("--init-from base --data foreign.bin -q 16 --tokenizer base")["warnings"]
    assert "do not name their tokenizer" not in " ".join(confirmed)
    Path("base/generation_config.json").unlink()
    Path("base/chat_template.jinja").write_text("{% for")
    assert "chat template of" in refusal("base --prompt Hi --chat", command="generate")
    Path("base/tokenizer_config.json").write_text("{bad")
    assert "tokenizer_config.json is damaged" in refusal("--init-from base")


def test_a_run_on_bytes_keeps_its_own_tokenizer_whatever_the_model_came_with(train):
    tiny_model("qwen2").save_pretrained("base")
    Path("base/tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    train("--init-from base", ONE_STEP, "--out run")
    warnings = " ".join(call("export run --out model --json").json["warnings"])
    assert "left out" in warnings
    assert "PreTrainedTokenizerFast" in warnings
    assert json.loads(Path("model/config.json").read_text())["eos_token_id"] == 255
    assert "prompt's 5 tokens" in refusal("run --prompt 'a b c' --max-tokens 300", command="generate")


def test_trained_weights_get_a_gentle_rate_and_a_warning_with_other_positions():
    tiny_model("llama").save_pretrained("base")

    def warnings(options):
        return " ".join(dry_run("--init-from base", options)["warnings"])

    job = dry_run("--init-from base --out run")["job"]
    assert (job["lr"], job["min_lr"]) == pytest.approx((5e-5, 5e-6))
    assert dry_run("--job run/job.json")["job"]["lr"] == 5e-5
    assert dry_run("--init-from base --lr 1e-3")["job"]["lr"] == 1e-3
    assert "adapt" in warnings("--rope-theta 1e6 --max-positions 512 -q 512")
    assert "--seq 256" in refusal("--init-from base -q 512")
    assert "--kv-heads 2" in refusal("--init-from base --kv-heads 3")


def edit_weights(change):
    weights = safetensors.torch.load_file("base/model.safetensors")
    change(weights)
    safetensors.torch.save_file(weights, "base/model.safetensors")


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda weights: weights.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda weights: weights.update({UP: weights[UP].T.contiguous()}), "has the shape [48, 70]"),
        (lambda weights: weights.update({UP: weights[UP].to(torch.int8)}), "quantized"),
    ],
)
def test_weights_that_do_not_fit_their_config_are_refused(change, expected):
    tiny_model("llama").save_pretrained("base")
    edit_weights(change)
    assert expected in refusal("--init-from base")


def test_weights_that_would_be_lost_are_not_passed_over_in_silence(train):
    tiny_model("llama").save_pretrained("base")
    edit_weights(lambda weights: weights.update({"score.weight": torch.ones(2)}))
    assert "score.weight" in " ".join(dry_run("--init-from base")["warnings"])
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    folder, codes = train.attempt("--init-from base", ONE_STEP)
    assert codes == [1]
    assert "two that differ" in folder.rank_log(0).read_text()


def test_a_rank_reads_only_the_rows_that_it_holds(monkeypatch):
    model = tiny_model("llama")
    model.save_pretrained("base")
    read_rows, sizes = start_weights._read_rows, []

    def counting(*arguments):
        rows = read_rows(*arguments)
        sizes.append(rows.numel())
        return rows

    monkeypatch.setattr(start_weights, "_read_rows", counting)
    read = start_weights.huggingface_weights(job_for(Path("base")), ["base/model.safetensors"])
    mlp = model.model.layers[0].mlp
    assert torch.equal(read("blocks.0.down.weight", 100, 60), mlp.down_proj.weight.T.flatten()[100:160])
    assert torch.equal(read("blocks.0.gate_and_up.up", 96, 48), mlp.up_proj.weight[2])
    assert sizes == [2 * 48, 48]


def test_a_model_that_no_family_holds_is_warned_of_and_not_exported(train):
    options = f"{TINY} --arch llama --qkv-bias --qk-norm -s 1"
    assert "cannot be exported" in " ".join(dry_run(options)["warnings"])
    train(options, "--out run")
    assert "both --qkv-bias and --qk-norm" in refusal("run --out model", command="export")


@pytest.mark.parametrize(("positions", "version"), [(32, "4.51"), (16, "4.56")])
def test_an_export_with_yarn_names_the_transformers_that_reads_it_rightly(train, positions, version):
    run = train(
        "--arch llama -l 1 -h 8 -e 1 -q 8 -s 1 --backend fsdp --rope-scaling yarn:4:8 --max-positions", positions
    )
    assert f"transformers {version} or newer" in call("export", run.path, "--out model").err
    assert json.loads(Path("model/config.json").read_text())["transformers_version"] == f"{version}.0"
