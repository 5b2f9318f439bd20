"""Runs on ranks in place of the trainer's own entry point, and records the bytes that one real step passes in."""

import json
import os
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from launcher.store.run.folder import RunFolder
from launcher.worker.trainer import Trainer

# Each operator's kind, and which of its arguments is passed in.
OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "_allgather_base_": ("all_gather", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "alltoall_base_": ("all_to_all", 1),
    "send": ("send", 0),
    "recv_": ("recv", 0),
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if operator.namespace == "c10d":
            kind, place = OPERATORS[operator.__name__.partition(".")[0]]
            self.bytes[kind] += sum(tensor.nbytes for tensor in tree_leaves(args[place]))
        return operator(*args, **(kwargs or {}))


def main():
    folder = RunFolder(Path(os.environ["GPTLAUNCH_JOB"]).parent)
    trainer = Trainer(folder, Path(os.environ["GPTLAUNCH_CONFIG"]))
    job = trainer.job
    batch = torch.ones(job.accum, job.batch, job.seq // job.cp + 1, dtype=torch.int64)
    trainer.engine.train(batch)
    with Recorder() as recorder:
        trainer.engine.train(batch)
    (folder.path / f"traffic-{trainer.ranks.rank}").write_text(json.dumps(recorder.bytes))
    trainer.ranks.barrier()
