"""`rehearse` with Hugging Face's libraries."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.rehearsals import (
    GIB,
    HF,
    LLAMA_PARAMETERS,
    ONE_GPU,
    SCRIPTS,
    TRAIN,
    TRAINER,
    model_folder,
    rehearsed,
    script,
    serving,
)

full = pytest.mark.full
LORA = "import peft\ndef adapted(model): return peft.get_peft_model(model, peft.LoraConfig(target_modules=['q_proj']))"
FAMILIES = (
    "gpt2 gpt_neox gptj opt bloom falcon mpt phi3 gemma2 qwen3 qwen3_moe mixtral",
    "deepseek_v3 gpt_oss olmo2 granite cohere starcoder2 smollm3 glm4 llama4_text mamba2 qwen3_next",
    "t5 bart bert modernbert vit convnext swin resnet whisper llava gemma3",
)


@pytest.mark.wide
def test_a_trainer_on_64_ranks_is_sharded_gathers_for_its_save_and_writes_nothing():
    model_folder()
    options = script(TRAINER, TRAIN, "trainer.save_model('final')")
    found = rehearsed("--nodes 8 --gpus 8 --zero 3 --accum 16 -b 2 --hardware h100-80gb", HF, options)
    assert found["parameters"] == LLAMA_PARAMETERS
    assert found["memory_bytes"]["optimizer"] == pytest.approx(12 * LLAMA_PARAMETERS / 64, rel=0.01)
    assert found["phase_peak_bytes"]["saving"] > 2 * 128256 * 4096
    per_token = 6 * (LLAMA_PARAMETERS - 128256 * 4096) + 12 * 2 * 4096 * 1024
    assert found["flops_per_step"] == pytest.approx(64 * 16 * 2 * 1024 * per_token, rel=0.001)
    assert not Path("final").exists()


@full
@pytest.mark.parametrize("engine", ["--zero 2", "--backend fsdp --zero 3"])
def test_offload_moves_the_optimizers_state_to_the_host(engine):
    model_folder()
    job = f"--gpus 2 -b 1 {engine} {HF} {script(TRAINER, TRAIN)}"
    on_gpu, offloaded = rehearsed(job), rehearsed(job, "--offload optimizer")
    assert on_gpu["memory_bytes"]["optimizer"] > 2 * GIB and "optimizer" not in offloaded["memory_bytes"]
    assert offloaded["host_memory_bytes"]["tensors"] > 2 * on_gpu["memory_bytes"]["optimizer"]


@full
@pytest.mark.parametrize(("optimizer", "each"), [("adamw_torch", 4), ("adamw_bnb_8bit", 2), ("paged_adamw_8bit", 0)])
def test_each_optimizer_keeps_its_bytes_for_each_weight(optimizer, each):
    model_folder(vocab_size=128, num_hidden_layers=4)
    found = rehearsed(ONE_GPU, "--zero 0 -b 1", HF, script(TRAINER, TRAIN), f"-- --optim {optimizer}")
    assert found["memory_bytes"]["optimizer"] / found["parameters"] == pytest.approx(each, abs=0.05)


@full
def test_logits_that_pile_up_in_an_evaluation_do_not_fit():
    model_folder()
    body = """
        def metrics(found): return {"right": (found.predictions.argmax(-1) == found.label_ids).mean()}
        hf.Trainer(load(), arguments, train_dataset=rows(), eval_dataset=rows(512), compute_metrics=metrics).train()
    """
    job = f"{ONE_GPU} --zero 0 -b 1 --eval-every 500 {HF} {script(TRAINER, body)}"
    found = rehearsed(job, outcome="does not fit")
    assert found["peak_at"]["phase"] == "evaluation" and found["peak_bytes"] > 512 * 1024 * 128256 * 4
    rehearsed(job, "-- --eval_accumulation_steps 1")


@full
@pytest.mark.parametrize("attention", ["flash_attention_2", "sdpa"])
def test_a_long_padded_batch_never_keeps_the_attention_scores(attention):
    model_folder(vocab_size=128, max_position_embeddings=16384)
    body = f"""
        import datasets
        def padded(rows):
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
            return {{"input_ids": ids, "labels": ids, "attention_mask": ids.sign()}}
        data = datasets.Dataset.from_dict({{"input_ids": [[1] * 9] * 5000 + [[1] * 16384]}})
        hf.Trainer(load(attn_implementation="{attention}"), arguments, padded, data).train()
    """
    found = rehearsed(ONE_GPU, "--zero 0 -b 2", HF, script(TRAINER, body))
    assert found["batch_shapes"]["input_ids"] == [2, 16384]
    assert found["memory_bytes"]["activations"] < 2 * 32 * 16384**2 * 2


@full
def test_of_a_quantized_model_on_a_hub_only_the_header_and_the_settings_are_fetched(monkeypatch):
    import transformers as hf

    shape = hf.LlamaConfig(hidden_size=512, intermediate_size=2048, num_hidden_layers=2, vocab_size=128)
    hf.LlamaForCausalLM(shape).save_pretrained("plain")
    packing = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    packed = hf.AutoModelForCausalLM.from_pretrained("plain", quantization_config=packing, device_map="cpu")
    packed.save_pretrained("packed", max_shard_size="3MB")
    with serving("packed") as (address, seen):
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HOME", str(Path("home").absolute()))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        body = "hf.Trainer(adapted(load('me/packed')), arguments, train_dataset=rows()).train()"
        found = rehearsed(ONE_GPU, "--zero 0", HF, script(TRAINER, LORA, body))
    assert found["parameters"] - found["trainable_parameters"] == packed.num_parameters()
    assert found["memory_bytes"]["parameters"] < 0.7 * packed.num_parameters()
    assert sum(size for *_, size in seen) < 100_000 and not list(Path("home").rglob("*.safetensors"))


@full
def test_what_a_hollow_model_computes_stays_out_of_the_cache_of_datasets(monkeypatch):
    monkeypatch.setenv("HF_HOME", str(Path("home").absolute()))
    Path("rows.jsonl").write_text('{"text": "a"}\n')
    body = """
        import datasets, torch
        data = datasets.load_dataset("json", data_files="rows.jsonl", split="train")
        data.map(lambda row: {"score": torch.randn(10**6, device="cuda").sum().item()})
        datasets.Dataset.from_generator(lambda: [{"score": 1.0}])
    """
    rehearsed(ONE_GPU, script(body), outcome="unknown")
    assert [path.name for path in Path("home").rglob("*.arrow")] == ["json-train.arrow"]


@full
@pytest.mark.parametrize("command", ["sft", "dpo", "trl sft"])
def test_trls_own_scripts_are_rehearsed(command):
    import transformers as hf

    model_folder()
    hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained("model")
    Path("data").mkdir()
    row = {"prompt": "a", "chosen": " b" * 99, "rejected": " c"} if command == "dpo" else {"text": "word " * 99}
    Path("data/train.jsonl").write_text(f"{json.dumps(row)}\n" * 200)
    job = [
        "--gpus 4 --zero 2",
        HF,
        "--script",
        Path(find_spec("trl").origin).with_name("scripts") / f"{command}.py",
        "--",
    ]
    if command == "trl sft":
        job = [ONE_GPU, "--script", Path(sys.executable).with_name("trl"), "-- sft --output_dir out"]
    found = rehearsed(*job, "--model_name_or_path model --dataset_name data --dtype bfloat16 --push_to_hub")
    assert found["parameters"] == LLAMA_PARAMETERS
    # DPO keeps a reference model too.
    assert found["memory_bytes"]["parameters"] == pytest.approx(LLAMA_PARAMETERS * (4 if command == "dpo" else 2), 0.01)


@full
@pytest.mark.parametrize("kinds", FAMILIES)
def test_many_families_of_transformers_are_rehearsed(kinds):
    Path("huge.toml").write_text('base = "h100-80gb"\nmemory_gib = 100000')
    found = rehearsed("--backend fsdp --hardware huge.toml --script", SCRIPTS / "families.py", "--", kinds)
    assert found["error"] is None and found["peak_bytes"] > GIB


@full
@pytest.mark.parametrize("version", [1, 2])
def test_a_sharded_checkpoint_is_saved_and_the_best_one_is_loaded_again(version):
    model_folder()
    fsdp = {"fsdp_version": version, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    config = {"distributed_type": "FSDP", "fsdp_config": fsdp | {"fsdp_state_dict_type": "SHARDED_STATE_DICT"}}
    Path("fsdp.yaml").write_text(json.dumps(config))
    body = "hf.Trainer(load(), arguments, train_dataset=rows(), eval_dataset=rows()).train()"
    job = f"--gpus 4 -b 1 --eval-every 500 --accelerate-config fsdp.yaml {HF} {script(TRAINER, body)}"
    found = rehearsed(job, "-- --load_best_model_at_end")
    assert found["parameters"] == LLAMA_PARAMETERS and {"saving", "evaluation"} <= found["phase_peak_bytes"].keys()
