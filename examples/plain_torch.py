"""A loop of your own in plain PyTorch, which reports its steps, saves when it is told to stop, and resumes.

gptlaunch run --backend fsdp --gpus 2 --script examples/plain_torch.py -- --steps 20 --result {out}/result.json
"""

import argparse
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoints
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def report(**fields: object) -> None:
    """Every rank may call it: only rank 0's lines are kept."""
    with open(os.environ["GPTLAUNCH_METRICS"], "a") as file:
        print(json.dumps(fields), file=file)


def state_of(model: torch.nn.Module, optimizer: torch.optim.Optimizer, losses: list[float]) -> dict:
    weights, moments = get_state_dict(model, optimizer)
    return {"weights": weights, "moments": moments, "losses": json.dumps(losses)}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--result", type=Path)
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
    global_batch = job["global_batch"]
    report(settings={"engine": "FSDP", "precision": "fp32", "global_batch": global_batch, "steps": arguments.steps})

    losses = []
    if saved := os.environ.get("GPTLAUNCH_RESUME"):
        state = state_of(model, optimizer, losses)
        checkpoints.load(state, checkpoint_id=saved)
        set_state_dict(model, optimizer, model_state_dict=state["weights"], optim_state_dict=state["moments"])
        losses = json.loads(state["losses"])

    received = [0]
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda number, _: received.append(number))

    # Each rank takes its share, so a resume on other ranks trains on the same samples.
    torch.manual_seed(0)
    inputs = torch.randn(global_batch, 8).chunk(dist.get_world_size())[dist.get_rank()].to(device)
    for step in range(len(losses) + 1, arguments.steps + 1):
        loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :2].sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach() / dist.get_world_size()
        dist.all_reduce(loss)
        losses.append(loss.item())
        report(step=step, loss=losses[-1])

        # A signal reaches the ranks at different moments, so they agree on the step at which to stop.
        stop_signal = torch.tensor(max(received), device=device)
        dist.all_reduce(stop_signal, dist.ReduceOp.MAX)
        if stop_signal:
            path = f"{os.environ['GPTLAUNCH_CHECKPOINTS']}/loop-{step}"
            # It returns once every rank's part is written.
            checkpoints.save(state_of(model, optimizer, losses), checkpoint_id=path)
            report(step=step, checkpoint=path)
            dist.destroy_process_group()
            sys.exit(128 + stop_signal.item())

    print(f"step {arguments.steps}: loss {losses[-1]:.4f}")
    if arguments.result and dist.get_rank() == 0:
        arguments.result.write_text(json.dumps({"losses": losses}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
