"""Reads a job's first weights. Each source gives any stretch of any flattened tensor, in fp32."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors import safe_open
from torch import Tensor

from launcher.data.order import seed_from
from launcher.divisibility import divide_rounding_up
from launcher.job.spec import Job
from launcher.models.base import ModelSpec
from launcher.models.tensors import TensorSpec
from launcher.problems import Failure
from launcher.store.checkpoints.reader import Checkpoint
from launcher.store.huggingface.model_folder import OUTPUT_LAYER, StoredTensor, bare_name, from_theirs, list_weights

# A reader takes a tensor's name, a start and a length.
Reader = Callable[[str, int, int], Tensor]
_BLOCK = 2**16


def seeded_weights(job: Job) -> Reader:
    """Return a reader of initial weights. Each block has its own seed, so a rank draws only what it holds."""
    # torch draws on one core, which would leave a GPU idle for ten seconds for each billion values.
    threads = torch.get_num_threads()
    each = ThreadPoolExecutor(threads).map if threads > 1 else map

    def read(name: str, start: int, length: int) -> Tensor:
        constant, deviation = job.model_spec.tensors[name].start
        if not deviation:
            return torch.full((length,), constant)
        blocks = range(start // _BLOCK, (start + length - 1) // _BLOCK + 1)
        values = torch.empty(len(blocks), _BLOCK)

        def draw(block: int, row: Tensor) -> None:
            row.normal_(generator=torch.Generator().manual_seed(seed_from(job.seed, name, block)))

        list(each(draw, blocks, values))
        return values.view(-1)[start % _BLOCK :][:length].mul_(deviation)

    return read


def checkpoint_values(checkpoint: Checkpoint, kind: str = "weight") -> Reader:
    return lambda name, start, length: torch.from_numpy(checkpoint.read(name, start, length, kind))


def huggingface_weights(job: Job, files: Sequence[str]) -> Reader:
    model = job.model_spec
    places = list_weights(files, model)

    def read(name: str, start: int, length: int) -> Tensor:
        pieces = []
        for part in model.tensors[name].huggingface_parts():
            first, stop = max(start, part.offset), min(start + length, part.offset + part.size)
            if first < stop:
                pieces.append(read_part(part, first - part.offset, stop - first))
        return torch.cat(pieces)

    def read_part(spec: TensorSpec, start: int, length: int) -> Tensor:
        row_size = spec.size // spec.shape[0]
        rows = slice(start // row_size, divide_rounding_up(start + length, row_size))
        values = _read_rows(model, spec, places[bare_name(model, spec.huggingface_name)], rows)
        is_stored_twice = spec.name == model.tied_tensor and OUTPUT_LAYER in places
        if is_stored_twice and not torch.equal(values, _read_rows(model, spec, places[OUTPUT_LAYER], rows)):
            raise Failure(
                f"The config of --init-from {job.init_from} ties the output layer to the token table, and its files "
                "hold two that differ. Set tie_word_embeddings to false there."
            )
        return values.flatten()[start % row_size :][:length].float()

    return read


def _read_rows(model: ModelSpec, spec: TensorSpec, stored: StoredTensor, rows: slice) -> Tensor:
    """Read some rows of our tensor from a Hugging Face file, without the rest of theirs where possible."""
    with safe_open(stored.file, "pt") as tensors:
        values: Tensor
        if spec.fused_projections > 1:
            # Our rows are scattered over their fused tensor, so all of it is read.
            values = from_theirs(model, spec, tensors.get_tensor(stored.key))[rows]
        elif spec.is_transposed:
            values = tensors.get_slice(stored.key)[:, rows].T
        else:
            values = tensors.get_slice(stored.key)[rows]
    return values
