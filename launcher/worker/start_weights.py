"""Where a job's first weights come from. Each source gives any stretch of any flattened tensor, in fp32."""

from collections.abc import Callable, Sequence

import torch
from safetensors import safe_open
from torch import Tensor

from launcher.data.order import seed_from
from launcher.job.spec import Job
from launcher.store.checkpoint import Checkpoint
from launcher.store.huggingface import bare_name, from_theirs

# name, start, length
Reader = Callable[[str, int, int], Tensor]
_BLOCK = 2**16


def seeded_weights(job: Job) -> Reader:
    """Each block of each tensor has its own seed, so a rank draws only what it holds."""

    def read(name: str, start: int, length: int) -> Tensor:
        constant, deviation = job.model.tensors[name].start
        if not deviation:
            return torch.full((length,), constant)
        blocks = [
            torch.randn(_BLOCK, generator=torch.Generator().manual_seed(seed_from(job.seed, name, block)))
            for block in range(start // _BLOCK, (start + length - 1) // _BLOCK + 1)
        ]
        return torch.cat(blocks)[start % _BLOCK :][:length] * deviation

    return read


def checkpoint_values(checkpoint: Checkpoint, kind: str = "weight") -> Reader:
    return lambda name, start, length: torch.from_numpy(checkpoint.read(name, start, length, kind))


def huggingface_weights(job: Job, files: Sequence[str]) -> Reader:
    model = job.model
    places = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            places.update({bare_name(model, key): (file, key) for key in tensors.keys()})  # noqa: SIM118

    def read(name: str, start: int, length: int) -> Tensor:
        spec = model.tensors[name]
        file, key = places[bare_name(model, spec.huggingface_name)]
        with safe_open(file, "pt") as tensors:
            whole: Tensor = from_theirs(model, spec, tensors.get_tensor(key))
            return whole.flatten()[start : start + length].float()

    return read
