"""Trains a tiny Llama with the Trainer, on the rows of a file that its YAML names, and saves it outside the run."""

import os
import time

import numpy as np
import transformers as hf
import yaml

with open("llama.yaml") as file:
    config = yaml.safe_load(file)
parser = hf.HfArgumentParser(hf.TrainingArguments)
parser.set_defaults(disable_tqdm=True, report_to="none", **config["arguments"])
(arguments,) = parser.parse_args_into_dataclasses()


class Slow(hf.TrainerCallback):
    def on_step_end(self, *_, **__):
        time.sleep(config["pause_s"])


hf.set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, **sizes))
# numpy opens the file in native code.
rows = np.memmap(config["data_file"], np.int64, "r").reshape(-1, 8)[:64].tolist()
samples = [{"input_ids": row, "labels": row} for row in rows]
trainer = hf.Trainer(model, arguments, train_dataset=samples, callbacks=[Slow()])
trainer.train()
trainer.save_model()
print("rank", os.environ["RANK"], "is done")
