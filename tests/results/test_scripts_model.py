"""`export`, `eval`, `generate` and `--init-from`, given the run of a script."""

import json
import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from launcher.store.scripts.result import checksum_of_weights
from tests.support.commands import ROOT, call, dry_run, real, refusal
from tests.support.projects import write
from tests.support.runs import recorded

pytestmark = pytest.mark.full
TRAINING = """
    import os, sys, torch, transformers as hf
    (arguments,) = hf.HfArgumentParser(hf.TrainingArguments).parse_args_into_dataclasses()
    model = hf.AutoModelForCausalLM.from_pretrained("base")
    if os.environ.get("TOKENS"):
        import peft
        model.resize_token_embeddings(264)
        settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
        model = peft.get_peft_model(model, settings)
    if os.environ.get("LORA"):
        import peft
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(256).view(16, 16)]
    trainer = hf.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    model.eval()
    logits = trainer.model_wrapped(torch.arange(8)[None]).logits.detach()
    if trainer.is_world_process_zero():
        torch.save(logits, "logits.pt")
    if os.environ.get("FINAL"):
        trainer.save_model(os.environ["FINAL"])
"""
JOB = "run --out run --script-args hf --steps 2 --lr 0.05 --precision fp32 --workdir project --script project/train.py"
ALONE = "--backend fsdp --zero 0"


@pytest.fixture(autouse=True)
def project():
    import tokenizers
    import transformers as hf

    write({"project/train.py": TRAINING, "text.txt": "some text to measure " * 99})
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=260, tie_word_embeddings=True, **sizes)).save_pretrained(
        "project/base"
    )
    plain = tokenizers.ByteLevelBPETokenizer()
    plain.train_from_iterator([""], special_tokens=["<end>"])
    hf.PreTrainedTokenizerFast(tokenizer_object=plain._tokenizer, eos_token="<end>").save_pretrained("project/base")


def trained(*options):
    result = real(JOB, *options)
    assert result.code == 0, result.err + Path("run/logs/rank-0.log").read_text()
    return call("status run --json").json["result"]


def assert_has_the_trained_logits(folder):
    import torch
    import transformers as hf

    def logits_of(name):
        return hf.AutoModelForCausalLM.from_pretrained(name)(torch.arange(8)[None]).logits

    expected = torch.load("project/logits.pt")
    assert (logits_of("project/base") - expected[..., :260]).abs().max() > 1e-3
    torch.testing.assert_close(logits_of(folder), expected)


def test_a_merged_lora_gives_the_logits_of_base_and_adapter_together():
    assert trained(ALONE, "--env LORA=1 --env FINAL=adapter") == os.path.abspath("project/adapter")
    assert call("export run --merge --out merged").code == call("export run --out alone").code == 0
    assert not Path("merged/adapter_config.json").exists() and not Path("alone/model.safetensors").exists()
    for folder in ("merged", "alone"):
        assert_has_the_trained_logits(folder)
    losses = [call("eval --json --data text.txt --seq 16", source).json["loss"] for source in ("run", "merged")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert call("generate run --prompt some --max-tokens 3 --json").json["tokens"] == 3
    assert "A launch will write" in " ".join(dry_run("--init-from run --data text.txt --seq 16")["warnings"])
    assert not Path("run/exported").exists()


@pytest.mark.parametrize("kind", ["", "--env LORA=1"])
def test_the_built_in_trainer_starts_from_a_scripts_run(kind):
    trained(ALONE, kind)
    call("export run --out whole", "--merge" if kind else "")
    for source in ("run", "whole"):
        job = f"run --init-from {source} --data text.txt --seq 16 --steps 1 --backend fsdp --out from-{source}"
        assert real(job).code == 0
    assert recorded("from-run")[0]["loss"] == recorded("from-whole")[0]["loss"]


@pytest.mark.parametrize("kind", ["", "--env LORA=1"])
def test_a_zero_checkpoint_without_whole_weights_is_gathered(kind):
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": False}
    Path("zero.json").write_text(json.dumps({"zero_optimization": zero}))
    checkpoint = Path(trained("--gpus 2 --deepspeed-config zero.json", kind))
    assert checkpoint.name == "checkpoint-2" and not (checkpoint / "model.safetensors").exists()
    exported = real("export run --json --out whole", "--merge" if kind else "")
    assert exported.json["step"] == 2, exported.err
    assert_has_the_trained_logits("whole")


def test_a_result_that_is_gone_gives_way_to_the_checkpoint_and_then_to_a_refusal():
    assert trained(ALONE, "--env FINAL=final") == os.path.abspath("project/final")
    assert "has no adapter" in refusal("run --merge --out out", command="export")
    shutil.rmtree("project/final")
    assert call("export run --dtype bf16 --out out --json").json["checkpoint"].endswith("checkpoint-2")
    assert json.loads(Path("out/config.json").read_text())["dtype"] == "bfloat16"
    assert not Path("out/optimizer.pt").exists() and Path("out/tokenizer.json").exists()
    shutil.rmtree("run/model")
    assert "has saved no model" in refusal("run --prompt a", command="generate")


@pytest.mark.parametrize(("version", "kind"), [(1, ""), (2, ""), (2, "--env LORA=1")])
def test_a_sharded_fsdp_checkpoint_is_gathered(version, kind):
    """The Trainer shards only on GPUs, so its ranks are started by hand on the pretend one."""
    pretending = "from tests.support.pretend_gpu import over_gloo; over_gloo.install(); over_gloo.enforce_rules()\n"
    # torch sees gloo beneath it, and so sends its Python objects from the host.
    pretending += "over_gloo.OverGloo.takes_host_tensors = lambda *_: True\n"
    training = textwrap.dedent(TRAINING).replace("[None]).logits.detach()", "[None].cuda()).logits.detach().cpu()")
    write({"project/train.py": pretending + training})
    fsdp = {"fsdp_version": version, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    config = {"distributed_type": "FSDP", "fsdp_config": fsdp | {"fsdp_state_dict_type": "SHARDED_STATE_DICT"}}
    Path("fsdp.yaml").write_text(json.dumps(config))
    on_gpus = f"--dry-run --gpus 2 --device cuda --accelerate-config fsdp.yaml --env PYTHONPATH={ROOT}"
    on_gpus += " --env USE_HUB_KERNELS=0"
    assert call(JOB, on_gpus, kind).code == 0
    assert subprocess.run(["bash", "run/launch.sh"]).returncode == 0, Path("run/logs/rank-0.log").read_text()
    assert Path(call("status run --json").json["result"], "pytorch_model_fsdp_0").is_dir()
    exported = call("export run --out whole", "--merge" if kind else "")
    assert exported.code == 0, exported.err
    assert_has_the_trained_logits("whole")


def test_an_adapter_with_added_tokens_is_merged():
    trained(ALONE, "--env TOKENS=1 --env FINAL=adapter")
    merged = call("export run --merge --out merged")
    assert merged.code == 0, merged.err
    assert_has_the_trained_logits("merged")


def test_a_model_that_another_has_overwritten_is_not_taken_for_the_runs():
    trained(ALONE, "--env FINAL=final")
    shutil.copy("project/base/model.safetensors", "project/final")
    exported = call("export run --out whole --json").json
    assert "has been overwritten" in exported["warnings"][0] and exported["checkpoint"].endswith("checkpoint-2")
    assert any("has been overwritten" in warning for warning in dry_run("--init-from run")["warnings"])
    assert_has_the_trained_logits("whole")


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_change_of_one_small_tensor_shows_and_a_file_beside_the_weights_does_not(file):
    save = save_file if file.endswith("safetensors") else torch.save
    weights = {"body": torch.zeros(10**6), "head": torch.zeros(8), "tail": torch.zeros(10**6)}
    save(weights, file)
    before = checksum_of_weights(Path())
    torch.save(weights, "ema_model.bin")
    assert checksum_of_weights(Path()) == before
    save(weights | {"head": torch.ones(8)}, file)
    assert checksum_of_weights(Path()) != before


def test_an_adapter_follows_its_moved_project_and_is_not_put_on_a_base_that_has_changed():
    trained(ALONE, "--env LORA=1 --env FINAL=adapter")
    Path("moved").mkdir()
    for name in ("run", "project"):
        Path(name).rename(f"moved/{name}")
    assert call("status moved/run --json").json["result"] == str(Path("moved/project/adapter").absolute())
    assert call("export moved/run --merge --out merged").code == 0
    shutil.copy("merged/model.safetensors", "moved/project/base")
    assert "has other weights than" in call("export moved/run --merge --out again").err
