"""A trainer of your own in plain PyTorch: gptlaunch starts the ranks, keeps their logs and supervises them.

gptlaunch run --backend fsdp --gpus 2 --script examples/plain_torch.py -- --steps 20 --result {out}/result.json
"""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--result", type=Path, required=True)
    arguments = parser.parse_args()
    job = json.loads(Path(os.environ["GPTLAUNCH_JOB"]).read_text())

    device = job["device"]
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(job["seed"])
    model = torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.GELU(), torch.nn.Linear(256, 2)).to(device)
    fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=job["lr"])

    torch.manual_seed(dist.get_rank())
    inputs = torch.randn(job["batch"], 8, device=device)
    losses = []
    for step in range(1, arguments.steps + 1):
        loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :2].sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.4f}")
    if dist.get_rank() == 0:
        arguments.result.write_text(json.dumps({"losses": losses}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
