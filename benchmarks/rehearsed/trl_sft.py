"""Fine-tunes with TRL on packed rows, as fms-hf-tuning did in its published runs. It works from TRL 0.11 on."""

import os

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    HfArgumentParser,
    PreTrainedTokenizerFast,
    default_data_collator,
)
from trl import SFTConfig, SFTTrainer

# The runs on one GPU were started without a launcher, and so without DDP.
if os.environ["WORLD_SIZE"] == "1":
    del os.environ["LOCAL_RANK"]
parser = HfArgumentParser(SFTConfig)
parser.add_argument("--model")
parser.add_argument("--length", type=int)
parser.add_argument("--method", choices=("full", "LoRA", "QLoRA"))
parser.add_argument("--attention", default="flash_attention_2")
parser.add_argument("--liger", type=int)
parser.set_defaults(max_steps=100, optim="adamw_torch", gradient_checkpointing=True, save_strategy="no")
training, own = parser.parse_args_into_dataclasses()
training.dataset_kwargs, training.remove_unused_columns = {"skip_prepare_dataset": True}, False

if own.liger:
    from liger_kernel.transformers import apply_liger_kernel_to_mistral

    # Those runs fused the loss, RMSNorm and RoPE, and not the MLP.
    apply_liger_kernel_to_mistral(swiglu=False)

loading = {"torch_dtype": torch.bfloat16, "attn_implementation": own.attention}
if own.method == "QLoRA":
    loading["quantization_config"] = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=torch.bfloat16 if training.world_size > 1 else torch.uint8,
    )
model = AutoModelForCausalLM.from_pretrained(own.model, **loading)
adapters = None
if own.method != "full":
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    adapters = LoraConfig(r=16, lora_dropout=0.1, target_modules=targets, task_type="CAUSAL_LM")
ids = torch.randint(model.config.vocab_size, (256, own.length)).numpy()
rows = Dataset.from_dict({"input_ids": ids, "labels": ids, "attention_mask": ids * 0 + 1})
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), eos_token="</s>", pad_token="</s>")
trainer = SFTTrainer(model, training, default_data_collator, rows, None, tokenizer, peft_config=adapters)
if adapters and trainer.is_fsdp_enabled:
    from peft.utils.other import fsdp_auto_wrap_policy

    trainer.accelerator.state.fsdp_plugin.auto_wrap_policy = fsdp_auto_wrap_policy(trainer.model)
trainer.train()
