"""Run on ranks, in place of the trainer's own entry point, to measure what they really hold."""

import gc
import json
import os
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from launcher.job.spec import Job
from launcher.store.run.folder import RunFolder
from launcher.worker.engines import make_engine
from launcher.worker.ranks import Ranks
from launcher.worker.trainer import Trainer


def live_bytes():
    """Of every floating-point tensor that is alive in this process."""
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    plain = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
    storages = [tensor.untyped_storage() for tensor in plain if tensor.is_floating_point() and not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure_states(trainer):
    """Between the two micro-batches of the second step, when gradients are being kept and no activations are."""
    engine, samples = trainer.engine, []
    micro_loss = engine.micro_loss

    def measured(*arguments):
        samples.append(live_bytes())
        return micro_loss(*arguments)

    engine.micro_loss = measured
    trainer.run()
    return samples[3]


class PeakTracker(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        made = [
            t.untyped_storage() for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.device.type == "cpu"
        ]
        self.storages.update(made)
        # Summing is slow, and the peak comes with a large tensor.
        if any(storage.nbytes() > 10**8 for storage in made):
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def peak_on_fake_tensors(job, config):
    """Steps rank 0 of a job of any size, with no memory behind its tensors and no other rank behind its messages."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    start_group, to_empty = dist.init_process_group, torch.nn.Module.to_empty
    dist.init_process_group = lambda *_, **__: start_group("fake", store=FakeStore(), rank=0, world_size=job.world_size)
    fake, tracker = FakeTensorMode(allow_non_fake_inputs=True), PeakTracker()

    def to_fake(module, device):
        with fake, tracker:
            return to_empty(module, device=device)

    torch.nn.Module.to_empty = to_fake
    engine = make_engine(job, config, Ranks(job))
    with fake, tracker:
        # The optimizer's moments exist only from the second step on.
        for _ in range(2):
            engine.train(torch.zeros(job.accum, job.batch, job.seq + 1, dtype=torch.int64))
    return tracker.peak


def main():
    folder = RunFolder(Path(os.environ["GPTLAUNCH_JOB"]).parent)
    if (folder.path / "large.json").exists():
        large = json.loads((folder.path / "large.json").read_text())
        found = peak_on_fake_tensors(Job.from_json(large["job"]), json.loads(large["files"]["fsdp.json"]))
    else:
        found = measure_states(Trainer(folder, Path(os.environ["GPTLAUNCH_CONFIG"])))
    (folder.path / f"measured-{os.environ['RANK']}").write_text(str(found))
