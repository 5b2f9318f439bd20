"""Trains in a plain loop on padded batches of 4 x 768 tokens, as PEFT's comparison of methods on MetaMathQA does.

The arguments are the model, and for LoRA its rank, its targets, and perhaps the word DoRA.
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

name, *adapters = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, device_map="cuda")
if adapters:
    targets = [word for word in adapters if word.endswith("_proj")]
    rank = int(adapters[0].removeprefix("r="))
    model = get_peft_model(model, LoraConfig(r=rank, target_modules=targets, use_dora="DoRA" in adapters))
model.train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(5000):
    ids = torch.randint(model.config.vocab_size, (4, 768), device="cuda")
    mask = torch.ones_like(ids)
    mask[-1, -8:] = 0
    optimizer.zero_grad()
    outputs = model(input_ids=ids, attention_mask=mask, labels=ids)
    outputs.loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
