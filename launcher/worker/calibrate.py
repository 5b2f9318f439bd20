"""Runs a rank of a calibration. All measure at once, as they would train, and rank 0 writes `calibration.json`."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from launcher.layout import Axis
from launcher.plan.timing import ELEMENTWISE_VALUES, OPTIMIZER_BYTES
from launcher.store.files import write_json
from launcher.worker.engines.base import DTYPES
from launcher.worker.probes.probe_ranks import join
from launcher.worker.ranks import Ranks

_ROUNDS = 7


class _Bench:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.is_gpu = ranks, ranks.device.type == "cuda"
        self.dtype = DTYPES[ranks.job.precision]

    def seconds(self, work: Callable[[], Any], repeats: int = 3) -> float:
        """Return the seconds that one call of `work` takes on the slowest rank, in the median round."""
        rounds = []
        for _ in range(_ROUNDS + 1):
            self.ranks.barrier()
            began = time.perf_counter_ns()
            for _ in range(repeats):
                work()
            if self.is_gpu:
                torch.cuda.synchronize()
            rounds += self.ranks.largest(time.perf_counter_ns() - began)
        return median(rounds[1:]) / repeats / 1e9

    def tensor(self, *shape: int) -> Tensor:
        return torch.randn(*shape, dtype=self.dtype, device=self.ranks.device, requires_grad=True)

    def there_and_back(self, function: Callable[..., Tensor], *inputs: Tensor) -> float:
        gradient = torch.ones_like(function(*inputs))
        return self.seconds(lambda: torch.autograd.grad(function(*inputs), inputs, gradient))

    def compute(self) -> dict[str, float]:
        # On a GPU, even the small product has to take longer than the host takes to launch it.
        rows, (small, large) = (32768, (2048, 8192)) if self.is_gpu else (1024, (128, 768))
        # Time per operation is (1 + knee x shortness) / speed, so two sizes give both.
        shortness = [1 / rows + 2 / side for side in (small, large)]
        costs = [
            self.there_and_back(functional.linear, self.tensor(rows, side), self.tensor(side, side))
            / (6 * rows * side**2)
            for side in (small, large)
        ]
        slope = max(0.0, (costs[0] - costs[1]) / (shortness[0] - shortness[1]))
        cost = max(costs[1] - slope * shortness[1], costs[1] / 2)
        batch, heads, seq, width = (8, 16, 2048, 128) if self.is_gpu else (4, 6, 256, 64)

        def attend(*qkv: Tensor) -> Tensor:
            return functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)

        attention_s = self.there_and_back(attend, *(self.tensor(batch, heads, seq, width) for _ in range(3)))
        attention_flops = 7 * batch * heads * seq**2 * width * (1 + slope / cost / seq)
        return {"matmul_flops": 1 / cost, "matmul_knee": slope / cost, "attention_flops": attention_flops / attention_s}

    def memory_bytes_s(self) -> float:
        """Measure memory bandwidth on a block's own norms, sums and activation.

        These are the operations whose traffic the planner counts.
        """
        tokens, hidden = (16384, 4096) if self.is_gpu else (1024, 384)

        def elementwise(stream: Tensor, wide: Tensor, weight: Tensor) -> Tensor:
            for _ in range(2):
                stream = stream + functional.layer_norm(stream, (hidden,), weight, weight)
            return stream + functional.gelu(wide, approximate="tanh")[:, :hidden]

        seconds = self.there_and_back(
            elementwise, self.tensor(tokens, hidden), self.tensor(tokens, 4 * hidden), self.tensor(hidden)
        )
        return ELEMENTWISE_VALUES * tokens * hidden * self.dtype.itemsize / seconds

    def optimizer_bytes_s(self) -> float:
        """Measure the bandwidth of everything that an optimizer step does to each parameter.

        It is measured separately because that work waits for memory, where an activation may not.
        """
        weight = self.tensor(2**27 if self.is_gpu else 2**23).detach()
        master = torch.nn.Parameter(weight.to(torch.float32, copy=True))
        total = master.grad = torch.zeros_like(master)
        optimizer = torch.optim.AdamW([master], fused=True)

        def update() -> None:
            total.zero_().add_(weight)
            total.div_(total.norm())
            optimizer.step()
            weight.copy_(master.detach())

        return OPTIMIZER_BYTES * len(weight) / self.seconds(update)

    def link(self, axis: Axis) -> dict[str, float]:
        """Measure the latency per hop of a ring all-reduce, and the bandwidth per rank."""
        group, size = self.ranks.group_along(axis), axis.size
        tiny = torch.zeros(size, device=self.ranks.device)
        large = torch.zeros(2**26 if self.is_gpu else 2**21, device=self.ranks.device)
        empty_s = self.seconds(lambda: dist.all_reduce(tiny, group=group), 20)
        full_s = self.seconds(lambda: dist.all_reduce(large, group=group))
        moved = 2 * large.nbytes * (size - 1) / size
        return {"latency_s": empty_s / (2 * (size - 1)), "bytes_s": moved / max(full_s - empty_s, full_s / 2)}


def main() -> None:
    folder, ranks = join()
    bench, layout = _Bench(ranks), ranks.job.layout
    measured: dict[str, Any] = {**bench.compute(), "memory_bytes_s": bench.memory_bytes_s()}
    measured["optimizer_bytes_s"] = bench.optimizer_bytes_s()
    if layout.gpus > 1:
        measured["link"] = bench.link(layout.within_node)
    if layout.nodes > 1:
        measured["network"] = bench.link(layout.across_nodes)
    if ranks.rank == 0:
        write_json(folder.path / "calibration.json", measured)
    ranks.barrier()


if __name__ == "__main__":
    main()
