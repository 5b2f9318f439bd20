"""Defines the rank grid: its axes, the groups along them, and each pipeline stage's share of the layers."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from launcher.divisibility import divide_rounding_up, divisors


class Axis(NamedTuple):
    """Describes one axis of the grid. A group along it is `size` ranks that lie `stride` apart."""

    size: int
    stride: int

    def coordinate(self, rank: int) -> int:
        return rank // self.stride % self.size

    def group_of(self, rank: int) -> range:
        first = rank - self.coordinate(rank) * self.stride
        return range(first, first + self.size * self.stride, self.stride)

    def neighbour(self, rank: int, steps: int) -> int:
        """Return the rank `steps` further along the axis, which wraps around as an interleaved pipeline does."""
        return self.group_of(rank)[(self.coordinate(rank) + steps) % self.size]


class Stage(NamedTuple):
    """Describes a pipeline stage's share of the model."""

    number: int
    layers: int
    is_first: bool
    is_last: bool


@dataclass(frozen=True)
class Layout:
    """Places a job's ranks on the grid.

    Ranks are numbered stage by stage, then replica by replica, so that a tensor group stays within a node. The replicas
    of a context group, and those of an expert group, are neighbours for the same reason.
    """

    nodes: int = 1
    gpus: int = 1
    mp: int = 1
    pp: int = 1
    interleave: int = 1
    shard_size: int = 1
    sequence_parallel: bool = False
    cp: int = 1
    ep: int = 1

    @property
    def world_size(self) -> int:
        return self.nodes * self.gpus

    @property
    def ranks_per_replica(self) -> int:
        """Return how many ranks hold one copy of the model between them."""
        return self.mp * self.pp

    @property
    def ranks_per_batch(self) -> int:
        """Return how many ranks work on the same sequences."""
        return self.ranks_per_replica * self.cp

    @property
    def adds_up(self) -> bool:
        """Return whether mp x pp x cp divides the world size.

        A layout that does not add up is refused. Until then, its dp is rounded down.
        """
        return self.world_size % self.ranks_per_batch == 0

    @cached_property
    def dp(self) -> int:
        return max(1, self.world_size // self.ranks_per_batch)

    @cached_property
    def data_ranks(self) -> int:
        """Return how many ranks a backend treats as data-parallel.

        Each has its own tokens, and their gradients are averaged.
        """
        return self.dp * self.cp

    def mp_sizes_that_add_up(self) -> list[int]:
        return [size for size in divisors(self.world_size) if replace(self, mp=size).adds_up]

    def pp_sizes_that_add_up(self) -> list[int]:
        return [size for size in divisors(self.world_size) if replace(self, pp=size).adds_up]

    def cp_sizes_that_add_up(self) -> list[int]:
        return [size for size in divisors(self.world_size) if replace(self, cp=size).adds_up]

    @cached_property
    def tensor(self) -> Axis:
        return Axis(self.mp, stride=1)

    @cached_property
    def data(self) -> Axis:
        return Axis(self.data_ranks, stride=self.mp)

    @cached_property
    def context(self) -> Axis:
        """Return the part of the data axis whose ranks each hold one piece of the same sequences."""
        return Axis(self.cp, self.data.stride)

    @cached_property
    def expert(self) -> Axis:
        """Return the part of the data axis whose ranks divide the experts among them."""
        return Axis(self.ep, self.data.stride)

    @cached_property
    def expert_data(self) -> Axis:
        """Return the part of the data axis whose ranks hold the same experts."""
        return Axis(max(1, self.data_ranks // self.ep), self.data.stride * self.ep)

    @cached_property
    def expert_shard(self) -> Axis:
        """Return the axis whose ranks divide the experts' optimizer state, as `shard` does for the other weights."""
        return Axis(self.shard_size // math.gcd(self.shard_size, self.ep), self.expert_data.stride)

    @cached_property
    def expert_replica(self) -> Axis:
        shards = self.expert_shard.size
        return Axis(self.expert_data.size // shards, self.expert_data.stride * shards)

    @cached_property
    def shard(self) -> Axis:
        """Return the inner part of the data axis, whose ranks divide the optimizer's state among them."""
        return Axis(self.shard_size, self.data.stride)

    @cached_property
    def replica(self) -> Axis:
        """Return the outer part of the data axis, whose ranks hold the same shard."""
        return Axis(self.data_ranks // self.shard_size, self.data.stride * self.shard_size)

    def shard_axis(self, *, of_experts: bool) -> Axis:
        return self.expert_shard if of_experts else self.shard

    def replica_axis(self, *, of_experts: bool) -> Axis:
        return self.expert_replica if of_experts else self.replica

    @cached_property
    def pipeline(self) -> Axis:
        return Axis(self.pp, stride=self.ranks_per_stage)

    @property
    def ranks_per_stage(self) -> int:
        return self.data_ranks * self.mp

    @property
    def within_node(self) -> Axis:
        return Axis(self.gpus, stride=1)

    @property
    def across_nodes(self) -> Axis:
        return Axis(self.nodes, stride=self.gpus)

    @property
    def token_shares(self) -> int:
        """Return the number of shares that the tokens are split into between the blocks."""
        return self.mp if self.sequence_parallel else 1

    def node_of(self, rank: int) -> int:
        return self.across_nodes.coordinate(rank)

    def groups(self, axis: Axis) -> list[list[int]]:
        """Return every group along an axis. Each rank is in exactly one."""
        firsts = [rank for rank in range(self.world_size) if axis.coordinate(rank) == 0]
        return [list(axis.group_of(first)) for first in firsts]

    def pipeline_ends(self, rank: int) -> range:
        """Return the first and the last rank of this rank's pipeline, which both hold a tied embedding table."""
        stages = self.pipeline.group_of(rank)
        return stages[:: max(1, self.pp - 1)]

    def nodes_crossed(self, axis: Axis) -> int:
        """Return how many nodes a group along the axis spans."""
        if self.nodes == 1:
            return 1
        return min(axis.size, divide_rounding_up(axis.size * axis.stride, self.gpus))

    def sharded_over(self, ranks: int) -> "Layout":
        if ranks == self.shard_size:
            return self
        return shared_layout(
            self.nodes, self.gpus, self.mp, self.pp, self.interleave, ranks, self.sequence_parallel, self.cp, self.ep
        )

    @property
    def chunks(self) -> int:
        """Return how many pieces the pipeline cuts the model into. Chunk `i` runs on stage `i % pp`."""
        return self.pp * self.interleave

    def chunk_layers(self, layers: int) -> list[range]:
        size, spare = divmod(layers, self.chunks)
        # The end chunks also hold the embedding and the loss, so spare blocks go to the middle first.
        takers = [*range(1, self.chunks - 1), 0]
        longer = set(takers[:spare])
        spans = []
        start = 0
        for chunk in range(self.chunks):
            stop = start + size + (1 if chunk in longer else 0)
            spans.append(range(start, stop))
            start = stop
        return spans

    def chunks_of_stage(self, number: int, layers: int) -> list[range]:
        return self.chunk_layers(layers)[number :: self.pp]

    def stages(self, layers: int) -> list[Stage]:
        spans = self.chunk_layers(layers)
        stages = []
        for number in range(self.pp):
            held = sum(len(span) for span in spans[number :: self.pp])
            stages.append(Stage(number, held, is_first=number == 0, is_last=number == self.pp - 1))
        return stages


# The search tries thousands of jobs on a few grids, so jobs on the same grid share its cached properties.
shared_layout = lru_cache(maxsize=1024)(Layout)
