"""Trains in a plain loop on padded batches of 4 rows, as PEFT's comparison of methods on MetaMathQA does.

The arguments are the model, the rows' length, and the adapter: IA3, or LoRA's rank, its targets and perhaps DoRA.
"""

import json
import os
import sys
import time

import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

name, length, *adapters = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, device_map="cuda")
if adapters == ["IA3"]:
    model = get_peft_model(model, IA3Config())
elif adapters:
    targets = [word for word in adapters if word.endswith("_proj")]
    rank = int(adapters[0].removeprefix("r="))
    model = get_peft_model(model, LoraConfig(r=rank, target_modules=targets, use_dora="DoRA" in adapters))
model.train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for step in range(1, 11):
    began = time.perf_counter()
    ids = torch.randint(model.config.vocab_size, (4, int(length)), device="cuda")
    mask = torch.ones_like(ids)
    mask[-1, -8:] = 0
    optimizer.zero_grad()
    outputs = model(input_ids=ids, attention_mask=mask, labels=ids)
    outputs.loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    torch.cuda.synchronize()
    figures = {"step_time_s": time.perf_counter() - began, "peak_memory_bytes": torch.cuda.max_memory_allocated()}
    with open(os.environ["GPTLAUNCH_METRICS"], "a") as file:
        print(json.dumps({"step": step, **figures}), file=file)
