"""Implements `--compile`. The blocks are alike, so compiling one serves all of them, however deep the model is."""

from collections.abc import Sequence

import torch

from launcher.worker.model.decoder import Decoder
from launcher.worker.model.loss import to_probabilities_for_compiler


def compile_model(chunks: Sequence[Decoder]) -> None:
    # torch's own random numbers keep the dropout masks what they are without compiling.
    compiled = torch.compile(dynamic=False, options={"fallback_random": True})
    for chunk in chunks:
        for block in chunk.blocks.values():
            # Compile only `forward`, so that the framework's hooks around the block stay as they are.
            block.forward = compiled(block.forward)
        if chunk.is_last:
            chunk.loss.to_probabilities = compiled(to_probabilities_for_compiler)
