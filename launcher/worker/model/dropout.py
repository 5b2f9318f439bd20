"""Dropout whose masks are seeded by their place, and so are the same when recomputed, resumed or run elsewhere."""

import torch
from torch import Tensor
from torch.nn import functional


class Dropout:
    def __init__(self, rate: float, seed: int) -> None:
        self.rate, self._seed = rate, seed

    def within(self, layer: object) -> "Dropout":
        return Dropout(self.rate, hash((self._seed, layer)))

    def __call__(self, x: Tensor, *site: int) -> Tensor:
        if not self.rate:
            return x
        self.seed_mask(x.device, *site)
        return functional.dropout(x, self.rate)

    # The compiler must not see the seed, or it would compile again for each.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def seed_mask(self, device: torch.device, *site: int) -> None:
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(hash((self._seed, *site)) & (2**63 - 1))
