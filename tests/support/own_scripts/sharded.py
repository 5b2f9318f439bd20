"""Trains a small model for two steps under one kind of sharding, on a GPU if there is one."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

kind = sys.argv[1]
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
if kind != "none":
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
with torch.device(device):
    blocks = [nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256)) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(2048, 256), *blocks, nn.Linear(256, 2048))
if kind == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif kind == "fsdp1":
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    model = FullyShardedDataParallel(model, auto_wrap_policy=wrap.ModuleWrapPolicy([nn.Sequential]))
elif kind == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    for module in (*blocks, model):
        fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
if kind.startswith("zero"):
    import deepspeed

    zero = {"stage": int(kind[-1]), "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6}
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}
    model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
for _ in range(2):
    ids = torch.randint(2048, (8, 64), device=device)
    loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
    if kind.startswith("zero"):
        model.backward(loss)
        model.step()
    else:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
