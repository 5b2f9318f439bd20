"""Hugging Face's Trainer under DeepSpeed, with the config that gptlaunch renders.

    gptlaunch run --gpus 2 --zero 2 --script examples/hf_trainer.py -- --deepspeed {config} --output-dir {out}/model

The Trainer insists that its arguments agree with the DeepSpeed config, so this script takes them from the job.
"""

import argparse
import json
import os
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--deepspeed", required=True)
    parser.add_argument("--output-dir", required=True)
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    job = json.loads(Path(os.environ["GPTLAUNCH_JOB"]).read_text())

    training = TrainingArguments(
        output_dir=arguments.output_dir,
        deepspeed=arguments.deepspeed,
        max_steps=arguments.steps,
        per_device_train_batch_size=job["batch"],
        gradient_accumulation_steps=job["accum"],
        learning_rate=job["lr"],
        adam_beta1=job["betas"][0],
        adam_beta2=job["betas"][1],
        adam_epsilon=job["eps"],
        weight_decay=job["weight_decay"],
        max_grad_norm=job["clip"],
        bf16=job["precision"] == "bf16",
        fp16=job["precision"] == "fp16",
        use_cpu=job["device"] == "cpu",
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    shape = GPT2Config(vocab_size=256, n_positions=32, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    text = torch.tensor(list(Path(__file__).read_bytes()))
    samples = [{"input_ids": window, "labels": window} for window in text.unfold(0, 32, 32)]
    trainer = Trainer(GPT2LMHeadModel(shape), training, train_dataset=samples)
    trainer.train()
    print(f"Trained by {type(trainer.model_wrapped).__name__}")
    trainer.save_state()


if __name__ == "__main__":
    main()
