"""Sends the few messages by which a script's ranks agree with one another."""

import os
import sys
import time
from collections.abc import Mapping
from typing import Any


class Peers:
    def __init__(self, device: Any, count: int) -> None:
        self.device, self.count = device, count
        self.rank = int(os.environ["RANK"]) % count

    @property
    def _torch(self) -> Any:
        return sys.modules["torch"]

    def sum(self, values: Mapping[str, float], loss: Any = None) -> dict[str, float]:
        """Return the values and a loss, each summed over the ranks in one message."""
        own = self._torch.tensor([0.0, *values.values()], dtype=self._torch.float64, device=self.device)
        if loss is not None:
            own[0] = loss
        if self.count > 1:
            self._torch.distributed.all_reduce(own)
        return dict(zip(("loss", *values), own.tolist(), strict=True))

    def from_first(self, value: Any) -> Any:
        values = [value]
        if self.count > 1:
            self._torch.distributed.broadcast_object_list(values, device=self.device)
        return values[0]

    def from_all(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            self._torch.distributed.all_gather_object(values, value)
        return values

    def meet(self, name: str) -> None:
        """Wait for all the ranks without a collective, since one of them may be inside another."""
        if self.count > 1:
            store = self._torch.distributed.distributed_c10d._get_default_store()
            store.add(f"gptlaunch/{name}", 1)
            while store.add(f"gptlaunch/{name}", 0) < self.count:
                time.sleep(0.1)
