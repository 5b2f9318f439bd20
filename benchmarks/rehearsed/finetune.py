"""Fine-tunes a causal model with the Trainer on random rows of one length, in full, with LoRA or with QLoRA."""

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, HfArgumentParser, Trainer, TrainingArguments

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--model")
parser.add_argument("--length", type=int, default=2048)
parser.add_argument("--attention", default="sdpa")
parser.add_argument("--method", choices=("full", "LoRA", "QLoRA"), default="full")
parser.set_defaults(output_dir="trained", max_steps=100, per_device_train_batch_size=1, report_to="none")
training, own = parser.parse_args_into_dataclasses()

loading = {"torch_dtype": torch.bfloat16, "attn_implementation": own.attention}
if own.method == "QLoRA":
    loading["quantization_config"] = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=torch.bfloat16 if training.fsdp else torch.uint8,
    )
model = AutoModelForCausalLM.from_pretrained(own.model, **loading)
if own.method != "full":
    from peft import LoraConfig, get_peft_model

    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = get_peft_model(model, LoraConfig(r=16, lora_dropout=0.1, target_modules=targets, task_type="CAUSAL_LM"))
    model.enable_input_require_grads()
ids = torch.randint(model.config.get_text_config().vocab_size, (256, own.length))
Trainer(model, training, train_dataset=[{"input_ids": row, "labels": row} for row in ids]).train()
