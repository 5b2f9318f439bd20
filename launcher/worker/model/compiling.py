"""`--compile`. The blocks are alike, so compiling one serves all of them, however deep the model is."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from launcher.worker.model.decoder import Decoder
from launcher.worker.model.layers import LayerFactory


def compile_model(chunks: Sequence[Decoder], factory: LayerFactory) -> None:
    # torch's own random numbers keep the dropout masks what they are without compiling.
    compiled = torch.compile(dynamic=False, options={"fallback_random": True})
    for chunk in chunks:
        for block in chunk.blocks.values():
            # Only the forward method, so that the framework's hooks around the block stay as they are.
            block.forward = compiled(block.forward)

    def whole_loss(logits: Tensor, targets: Tensor) -> Tensor:
        """Compiled, it holds no fp32 logits, and so needs no slices."""
        return functional.cross_entropy(logits[:, : logits.shape[1] - factory.padding].float(), targets.flatten())

    if chunks[0].job.mp == 1:
        vars(factory)["loss"] = compiled(whole_loss)
