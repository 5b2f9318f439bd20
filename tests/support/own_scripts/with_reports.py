"""A loop that rotates its checkpoints carelessly: it removes the old one first, or overwrites it."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import knobs
import torch
import torch.distributed as dist
from knobs import KNOBS


def report(**fields):
    with open(os.environ["GPTLAUNCH_METRICS"], "a") as file:
        print(json.dumps(fields), file=file)


def save(step):
    folder = Path(os.environ.get("FOLDER", KNOBS.get("folder", os.environ["GPTLAUNCH_CHECKPOINTS"])))
    path = folder / ("last" if KNOBS.get("overwrites") else f"step-{step}")
    if knobs.RANK == 0:
        folder.mkdir(exist_ok=True)
        for old in folder.glob("step-*") if KNOBS.get("rotates", True) else ():
            shutil.rmtree(old)
        path.mkdir(exist_ok=True)
        torch.save(model.state_dict(), path / "model.pt")
        (path / "step").write_text(str(step))
        torch.save(optimizer.state_dict(), path / "optimizer.pt")
    dist.barrier()
    report(step=step, checkpoint=str(path))


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(knobs.Model())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
share = KNOBS.get("batch", 4 // knobs.RANKS)
report(settings={"lr": 0.01, "global_batch": share * knobs.RANKS})
done, received = 0, [0]
if saved := os.environ.get("GPTLAUNCH_RESUME"):
    model.load_state_dict(torch.load(f"{saved}/model.pt"))
    optimizer.load_state_dict(torch.load(f"{saved}/optimizer.pt"))
    done = int(Path(saved, "step").read_text())
signal.signal(signal.SIGTERM, lambda number, _: received.append(number))

for step in range(done + 1, knobs.STEPS + 1):
    torch.manual_seed(step)
    batch = knobs.rows(20)[torch.randperm(20)[knobs.RANK * share :][:share]]
    knobs.stop_at(step, through_parent=True)
    loss = knobs.spoiled(model(batch)["loss"], step)
    loss.backward()
    if step == KNOBS.get("bad_gradients_at"):
        next(model.parameters()).grad.fill_(torch.inf)
    optimizer.step()
    optimizer.zero_grad()
    agreed = torch.tensor([loss.item() / knobs.RANKS, bool(max(received))])
    dist.all_reduce(agreed)
    report(step=step, loss=agreed[0].item())
    if agreed[1] or step % KNOBS.get("save_every", 2) == 0 or step == knobs.STEPS:
        save(step)
    if agreed[1]:
        sys.exit(143)
