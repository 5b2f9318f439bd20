"""Runs on ranks of the pretend GPU in place of the trainer's own entry point, and notes what its third step does."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from launcher.store.run.folder import RunFolder
from launcher.worker.trainer import Trainer
from tests.support.pretend_gpu import over_gloo, waits

# The matrix products and the GPUs' messages, in the order in which they are started.
events = []


class Timeline(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        name = operator.__name__.partition(".")[0]
        if name in ("mm", "addmm", "addmm_"):
            events.append("product")
        elif operator.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(value for value in args if type(value).__name__ == "ScriptObject"))
            if group.group_name not in over_gloo.gloo_groups:
                events.append(name.strip("_"))
        # Gemini's parameters would otherwise answer for themselves.
        with torch._C.DisableTorchFunction():
            return operator(*args, **(kwargs or {}))


def main():
    folder = RunFolder(Path(os.environ["GPTLAUNCH_JOB"]).parent)
    trainer = Trainer(folder, Path(os.environ["GPTLAUNCH_CONFIG"]))
    after_step, timeline, found = trainer._after_step, Timeline(), {}

    def watched(is_first):
        result = after_step(is_first)
        if trainer.position.step == 2:
            waits.noted.clear()
            events.clear()
            timeline.__enter__()
        elif trainer.position.step == 3:
            timeline.__exit__(None, None, None)
            found.update(waits=list(waits.noted), events=list(events))
        return result

    trainer._after_step = watched
    trainer.run()
    (folder.path / f"step-{trainer.ranks.rank}.json").write_text(json.dumps(found))
