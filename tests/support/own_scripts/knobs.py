"""What the scripts beside it share. A test sets them up through `knobs.json`, as a user would through a YAML file."""

import json
import os
import signal
import time
from pathlib import Path

import torch

KNOBS = json.loads(Path("knobs.json").read_text()) if Path("knobs.json").exists() else {}
RUN = Path(os.environ["GPTLAUNCH_JOB"]).parent
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
SEED = int(os.environ.get("SEED", 0))
STEPS = int(os.environ.get("STEPS", KNOBS.get("steps", 12)))


def rows(count):
    """The first token is the row's number."""
    made = torch.randint(64, (count, 8), generator=torch.Generator().manual_seed(SEED))
    made[:, 0] = torch.arange(count)
    return made


def note_samples(batch):
    if KNOBS.get("notes_samples"):
        with open(RUN / "samples", "a") as file:
            print(*batch[:, 0].tolist(), file=file)


def spoiled(loss, step):
    """From that step on, the loss and the gradients are not finite."""
    return loss * torch.nan if step >= int(os.environ.get("NAN_FROM", KNOBS.get("nan_from", 10**9))) else loss


def evaluate_slowly():
    """The first evaluation is stopped, and each of its batches would take so long."""
    if "slow_evaluation" not in KNOBS or (RUN / "resumed").exists():
        return
    if RANK == 0 and not (RUN / "asked").exists():
        (RUN / "asked").touch()
        (RUN / ".control" / "stop").touch()
    time.sleep(KNOBS["slow_evaluation"])


def stop_at(step, *, through_parent=False):
    if step == int(os.environ.get("STOP_AT", 0)) and through_parent:
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(0.3)
    elif step == int(os.environ.get("STOP_AT", 0)) and RANK == RANKS - 1:
        os.kill(os.getpid(), signal.SIGTERM)
    if step == int(os.environ.get("KILL_AT", 0)) and RANK == RANKS - 1 and os.environ.get("RESTART", "0") == "0":
        os.kill(os.getpid(), signal.SIGKILL)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(SEED)
        dropout = torch.nn.Dropout(KNOBS.get("dropout", 0.1))
        self.layers = torch.nn.Sequential(torch.nn.Embedding(64, 16), dropout, torch.nn.Linear(16, 64))

    def forward(self, input_ids, labels=None):
        logits = self.layers(input_ids[:, :-1])
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), input_ids[:, 1:].flatten())}
