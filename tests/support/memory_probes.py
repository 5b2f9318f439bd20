"""Run on ranks, in place of the trainer's own entry point, to measure what they really hold."""

import gc
import os
from pathlib import Path

import torch

from launcher.store.run.folder import RunFolder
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


def main():
    folder = RunFolder(Path(os.environ["GPTLAUNCH_JOB"]).parent)
    found = measure_states(Trainer(folder, Path(os.environ["GPTLAUNCH_CONFIG"])))
    (folder.path / f"measured-{os.environ['RANK']}").write_text(str(found))
