"""Seeds each dropout mask by its place, so that it is the same when recomputed, resumed or run elsewhere."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class Dropout:
    def __init__(self, rate: float, seed: int) -> None:
        self.rate, self._seed = rate, seed
        # The compiler would compile again for each new number, but not for a new tensor.
        self._seed_for_compiler = torch.tensor(seed) if rate else None

    def within(self, layer: object) -> "Dropout":
        return Dropout(self.rate, hash((self._seed, layer)))

    def __call__(self, x: Tensor, *site: int) -> Tensor:
        if not self.rate:
            return x
        if torch.compiler.is_compiling():
            dropped: Tensor = _seeded_dropout(x, self.rate, self._seed_for_compiler, list(site))[0]
            return dropped
        _seed_generator(x.device, self._seed, *site)
        return functional.dropout(x, self.rate)

    def seed_attention(self, device: torch.device, head_share: int) -> None:
        """Seed the generator for attention's dropout.

        A compiled block cannot seed. Attention is its first draw, so the decoder also calls this before each block.
        """
        if self.rate and not torch.compiler.is_compiling():
            _seed_generator(device, self._seed, 0, head_share)


def _seed_generator(device: torch.device, *place: int) -> None:
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(hash(place) & (2**63 - 1))


@torch.library.custom_op("gptlaunch::seeded_dropout", mutates_args=())
def _seeded_dropout(x: Tensor, rate: float, seed: Tensor, site: list[int]) -> tuple[Tensor, Tensor]:
    """Seed and draw in one operator, which leaves a compiled block in one piece. Return the output and the mask."""
    _seed_generator(x.device, int(seed), *site)
    return torch.native_dropout(x, rate, True)


@_seeded_dropout.register_fake
def _shapes(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


def _save_mask(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.rate = inputs[1]
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
    (mask,) = ctx.saved_tensors
    return gradient * mask / (1 - ctx.rate), None, None, None


_seeded_dropout.register_autograd(_backward, setup_context=_save_mask)
