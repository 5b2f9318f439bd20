"""Moves training state between an engine's slabs and the layout-free form that checkpoints have."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from launcher.job.problems import Failure
from launcher.store.checkpoint import KINDS, Checkpoint
from launcher.store.checkpoint_writer import RankWriter, draft_path, prune, publish
from launcher.store.weights import EMBEDDING, is_tensor_split, weight_shapes
from launcher.worker import adam
from launcher.worker.engines.base import Engine, LossScale, Piece, Slab
from launcher.worker.start_weights import Reader, checkpoint_values

_STRETCH_VALUES = 2**24
# The options that decide how master weights are packed into slabs.
_PACKING = ("backend", "gpus", "nodes", "mp", "pp", "interleave", "shard_size", "zero", "precision", "grad_dtype")


class Position(NamedTuple):
    step: int = 0
    samples: int = 0


class State:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.job, self.ranks = engine, engine.job, engine.ranks
        self.shapes = weight_shapes(self.job)

    def _stretches(self, slab: Slab, share: int = 0, shares: int = 1) -> Iterator[Piece]:
        """The slab's pieces as stretches of whole tensors, without vocabulary padding, and none of them huge."""
        for name, start, length, offset in slab.pieces:
            size = math.prod(self.shapes[name])
            if is_tensor_split(name):
                shard = self.job.vocab_rows * self.job.hidden if name == EMBEDDING else size // self.job.mp
                start += self.ranks.tensor_rank * shard
            length = max(0, min(length, size - start))
            stop = length * (share + 1) // shares
            for first in range(length * share // shares, stop, _STRETCH_VALUES):
                yield Piece(name, start + first, min(_STRETCH_VALUES, stop - first), offset + first)

    def _fill(self, target: Tensor, slab: Slab, read: Reader) -> Tensor:
        flat = target.view(-1).zero_()
        for name, start, length, offset in self._stretches(slab):
            flat[offset : offset + length].copy_(read(name, start, length))
        return target

    @torch.no_grad()
    def load_weights(self, read: Reader) -> None:
        for slab in self.engine.slabs():
            self._fill(slab.values, slab, read)
        self.engine.publish_weights()

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint) -> Position:
        manifest, engine = checkpoint.manifest, self.engine
        self.load_weights(checkpoint_values(checkpoint))
        for slab in engine.slabs() if engine.is_adam and manifest["optimizer_steps"] else ():
            first, second = (
                self._fill(torch.empty_like(slab.values), slab, checkpoint_values(checkpoint, kind))
                for kind in KINDS[1:]
            )
            adam.write_moments(engine.optimizer, slab.owner, (first, second), manifest["optimizer_steps"])
        if self._quantized_file in checkpoint.files and self._is_packed_as(checkpoint):
            saved = safetensors.torch.load_file(checkpoint.path / self._quantized_file)
            for key, tensor in self._quantized().items():
                tensor.copy_(saved[key])
        if self.job.precision == "fp16" and manifest["loss_scale"]:
            engine.set_loss_scale(LossScale(**manifest["loss_scale"]))
        return Position(manifest["step"], manifest["samples"])

    @torch.no_grad()
    def save(self, folder: Path, position: Position, saved_job: dict[str, Any], tokenizer: Path) -> Path | None:
        """Every rank calls it. Rank 0 gets the checkpoint's path."""
        draft = draft_path(folder, position.step)
        try:
            writer = RankWriter(draft, self.ranks.rank)
            self._write_slabs(writer)
            if self.ranks.rank == 0 and tokenizer.exists():
                writer.add_file(tokenizer.name, tokenizer.read_bytes())
            parts = self.ranks.gather((writer.files, adam.updates_made(self.engine.optimizer) * self.engine.is_adam))
            if not parts:
                return None
            manifest = {
                **position._asdict(),
                "optimizer_steps": max(updates for _, updates in parts),
                "loss_scale": self.engine.loss_scale()._asdict() if self.job.precision == "fp16" else None,
                "job": saved_job,
                "tensors": self.shapes,
                "files": {name: entry for files, _ in parts for name, entry in files.items()},
            }
            path = publish(draft, manifest)
            prune(folder, self.job.keep, self.job.keep_every)
            return path
        except OSError as error:
            raise Failure(
                f"Cannot save step {position.step} in {folder}: {error.strerror}. Earlier checkpoints are intact. "
                "Make room, or lower --keep, and resume."
            ) from error

    def _write_slabs(self, writer: RankWriter) -> None:
        engine = self.engine
        for slab in engine.slabs():
            state = engine.optimizer.state.get(slab.owner) if engine.is_adam else None
            tensors = (slab.values, *adam.read_moments(state, slab.values))
            for name, start, length, offset in self._stretches(slab, engine.copy_index, engine.copies):
                if self.ranks.is_original(name):
                    stretches = (tensor.view(-1)[offset : offset + length].cpu().numpy() for tensor in tensors)
                    writer.add(name, start, dict(zip(KINDS, stretches, strict=True)))
        writer.flush()
        if engine.copy_index == 0 and (quantized := self._quantized()):
            writer.add_file(self._quantized_file, safetensors.torch.save(quantized))

    @property
    def _quantized_file(self) -> str:
        replicas_before = self.engine.copy_index * (self.job.dp // self.engine.copies)
        return f"8bit-{self.ranks.rank - replicas_before * self.job.mp}.safetensors"

    def _quantized(self) -> dict[str, Tensor]:
        return {
            f"{index}/{key}": tensor
            for index, slab in enumerate(self.engine.slabs())
            for key, tensor in adam.quantized_state(self.engine.optimizer, slab.owner).items()
        }

    def _is_packed_as(self, checkpoint: Checkpoint) -> bool:
        return all(getattr(self.job, name) == getattr(checkpoint.job, name) for name in (*_PACKING, "offload"))
