"""Finds the model or adapter that a script's run has come to."""

import contextlib
import json
import os
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .checkpoints import ScriptCheckpoints
from .notes import read_script_notes
from .seals import located

# This folder of a run has the config and the tokenizer that its sharded checkpoints lack.
MODEL_FILES = ".model-files"
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin")
WEIGHT_FILES = ("model*.safetensors*", "adapter_model.*", "pytorch_model.bin*", "pytorch_model-*")
_SAMPLE_BYTES, _DIRECTORY_BYTES = 2**8, 2**18
ZERO_TAG, FSDP_SHARDS, FSDP_WHOLE = "latest", "pytorch_model_fsdp_0", "pytorch_model_fsdp.bin"


def is_described(folder: str | os.PathLike[str]) -> bool:
    return any(Path(folder, name).is_file() for name in ("config.json", ADAPTER_CONFIG))


def has_weights(folder: str | os.PathLike[str]) -> bool:
    """Return whether transformers or PEFT can load the folder as it is."""
    return is_described(folder) and any(_holds_values(Path(folder, name)) for name in (*_WEIGHTS, *_PICKLED))


def _holds_values(file: Path) -> bool:
    """Return False also for a mere header, as the Trainer writes for an adapter that ZeRO 3 has not gathered."""
    try:
        with file.open("rb") as opened:
            start = 8 + int.from_bytes(opened.read(8), "little") if file.suffix == ".safetensors" else 0
        return file.stat().st_size > start
    except OSError:
        return False


def checksum_of_weights(folder: Path) -> int:
    """Return a checksum of samples from each of the folder's tensors, which tells one training's from another's."""
    checksum = 0
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        for path in sorted(path for pattern in WEIGHT_FILES for path in folder.glob(pattern)):
            with path.open("rb") as file:
                for start, length in _samples_in(file):
                    checksum = zlib.crc32(os.pread(file.fileno(), length, max(0, start)), checksum)
    return checksum


def _samples_in(file: BinaryIO) -> list[tuple[int, int]]:
    size = os.fstat(file.fileno()).st_size
    if not file.name.endswith(".safetensors"):
        # torch's zip archive ends with a checksum of each tensor.
        return [(size - _DIRECTORY_BYTES, _DIRECTORY_BYTES)]
    length = min(size, int.from_bytes(file.read(8), "little"))
    spans = [entry["data_offsets"] for name, entry in json.loads(file.read(length)).items() if name != "__metadata__"]
    ends = [end for start, stop in spans for end in ((start + stop) // 2, stop)]
    return [(8 + length + end - _SAMPLE_BYTES, _SAMPLE_BYTES) for end in ends]


class SavedModel(NamedTuple):
    path: Path
    step: int | None = None
    # This holds the config. For a sharded checkpoint, it is another folder than `path`.
    described_in: Path | None = None
    # This is the model that the script began from, whose tokenizer serves if none was saved.
    origin: str | None = None
    origin_checksum: int | None = None
    is_checkpoint: bool = False
    warnings: tuple[str, ...] = ()

    @property
    def files(self) -> Path:
        return self.described_in or self.path

    @property
    def is_sharded(self) -> bool:
        return self.described_in is not None

    @property
    def is_adapter(self) -> bool:
        return (self.files / ADAPTER_CONFIG).is_file()


def _model_in(folder: Path, step: int, run: Path) -> SavedModel | None:
    if has_weights(folder):
        return SavedModel(folder, step)
    if not any((folder / name).exists() for name in (ZERO_TAG, FSDP_SHARDS, FSDP_WHOLE)):
        return None
    described_in = next(filter(is_described, (run / MODEL_FILES, folder)), None)
    return SavedModel(folder, step, described_in) if described_in else None


def saved_model(checkpoints: ScriptCheckpoints, *, verifies: bool = False) -> SavedModel | None:
    """Return what the script saved last as a model, or its newest checkpoint if that is of a later step."""
    run = checkpoints.run
    notes = read_script_notes(run)
    found, warnings = None, []
    for step, path, mark in reversed(notes.results):
        found = _model_in(located(path, run), step, run)
        if found and (found.is_sharded or checksum_of_weights(found.path) == mark):
            break
        if found:
            warnings.append(f"{found.path} has been overwritten since the run saved its model there, and is not used.")
        found = None
    for seal in checkpoints.seals():
        if found and (found.step or 0) >= seal.step:
            break
        model = _model_in(seal.path, seal.step, run)
        if model and not (verifies and seal.fault(thorough=False)):
            found = model._replace(is_checkpoint=True)
            break
    origin = notes.origin
    if origin and notes.origin_checksum is not None:
        origin = str(located(origin, run))
    return found and found._replace(origin=origin, origin_checksum=notes.origin_checksum, warnings=tuple(warnings))
