"""Runs the job as a plain PyTorch loop in one fp32 process, for the curve that every backend must follow."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from launcher.data.order import seed_from
from launcher.data.samples import Samples
from launcher.job.learning_rate import learning_rate
from launcher.job.spec import Job
from launcher.layout import Layout
from launcher.store.run.folder import RunFolder
from launcher.worker.checkpointing.start_weights import Reader, seeded_weights
from launcher.worker.model import make_decoder
from launcher.worker.model.decoder import Decoder


def whole_model(job: Job, read: Reader) -> Decoder:
    model = make_decoder(job)
    for name, parameter in model.named_parameters():
        values = parameter.data.zero_().view(-1)
        for on_rank, in_whole, length in job.model_spec.tensors[name].places(Layout(), rank=0):
            values[on_rank : on_rank + length] = read(name, in_whole, length)
    return model


def reference_curve(folder: RunFolder) -> list[dict[str, Any]]:
    saved = folder.read_job()
    job = saved.job
    samples = Samples(job, saved.inputs.data, "training", folder.path)
    model = whole_model(job, seeded_weights(job))
    matrices = {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": job.weight_decay}
    vectors = {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0}
    optimizer = torch.optim.AdamW([matrices, vectors], betas=job.betas, eps=job.eps)
    curve = []
    for step in range(1, job.steps + 1):
        numbers = range((step - 1) * job.global_batch, step * job.global_batch)
        tokens = torch.stack([torch.from_numpy(samples.window(number)) for number in numbers])
        model.begin_step(seed_from(job.seed, "dropout", step, 0))
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip or float("inf"))
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(job, step)
        optimizer.step()
        optimizer.zero_grad()
        curve.append({"step": step, "loss": loss.item(), "grad_norm": norm.item()})
    return curve


def main() -> None:
    folder = RunFolder(Path(os.environ["GPTLAUNCH_JOB"]).parent)
    (folder.path / "reference.json").write_text(json.dumps(reference_curve(folder)))
