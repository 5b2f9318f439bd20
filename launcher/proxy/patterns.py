"""The schedules of the reference proxies. Each takes a preset's numbers, and writes one rank's iteration."""

from collections.abc import Callable, Mapping
from typing import Any

from launcher.proxy.program import Group, Program, peer, strided

Numbers = Mapping[str, Any]
_SPATIAL_RANKS = 4
# The published times are for a layer that is split this many ways.
_TIMED_SHARDS = 4


def _layers_per_stage(n: Numbers) -> int:
    return int(n.get("layers", n["stages"]) // n["stages"])


def _stage_work(n: Numbers, p: Program, direction: str) -> None:
    if "experts" in n:
        p.compute(_layers_per_stage(n) * n[f"{direction}_us"])
        p.compute(_layers_per_stage(n) * (n[f"expert_{direction}_us"] // n["experts"]))
    else:
        p.compute(_layers_per_stage(n) * n[f"{direction}_us"] * _TIMED_SHARDS / n["shards"])


def _stage_collectives(n: Numbers, p: Program, rank: int) -> None:
    for _ in range(2 * _layers_per_stage(n)):
        if "experts" in n:
            p.message("all_to_all", n["activation"] // n["experts"], strided("expert", rank, n["stages"], n["experts"]))
        else:
            p.message("all_reduce", n["activation"], strided("tensor", rank, n["stages"], n["shards"]))


def pipeline(n: Numbers, p: Program, rank: int, world: int) -> None:
    """All forward passes, then all backward passes."""
    stages, layers = n["stages"], _layers_per_stage(n)
    for direction, step in (("forward", 1), ("backward", -1)):
        receives, sends = (0 <= rank % stages + offset < stages for offset in (-step, step))
        for _ in range(n.get("micro_batches", 2 * stages)):
            if receives:
                p.message("recv", n["activation"], peer("pipeline", rank - step))
            p.wait(direction)
            _stage_work(n, p, direction)
            if sends:
                p.message("send", n["activation"], peer("pipeline", rank + step), direction)
            _stage_collectives(n, p, rank)
        p.wait(direction)
    replica = ranks_per_replica(n)
    replicas = strided("expert gradient" if "experts" in n else "data", rank, replica, world // replica)
    if "experts" in n:
        p.message("all_reduce", layers * n["expert_parameters"] // n["experts"], replicas)
        p.message("all_reduce", layers * n["layer_parameters"], strided("data", rank, stages, world // stages))
    else:
        p.message("all_reduce", layers * n["layer_parameters"] // n["shards"], replicas)


def one_step(n: Numbers, p: Program, rank: int, world: int) -> None:
    """Stages pair up: the even one goes forward while the odd one goes backward."""
    partner = peer("pipeline", rank ^ 1)
    p.message("recv", n["activation"], partner, "swap")
    _stage_work(n, p, "backward" if rank % 2 else "forward")
    _stage_collectives(n, p, rank)
    p.message("send", n["activation"], partner, "swap")
    p.wait("swap")


def exchange(n: Numbers, p: Program, rank: int, world: int) -> None:
    stages, stage = n["stages"], rank % n["stages"]
    for step in (1, -1):
        for _ in range(n["micro_batches"]):
            for kind, offset in (("send", step), ("recv", -step)):
                if 0 <= stage + offset < stages:
                    p.message(kind, n["activation"], peer("pipeline", rank + offset), "pass")
            p.wait("pass")
    layers = [n["first_layer"], *[n["middle_layer"]] * (n["layers"] - 2), n["last_layer"]]
    for size in layers[stage * _layers_per_stage(n) :][: _layers_per_stage(n)] if world > stages else ():
        p.message("all_reduce", size, strided("data", rank, stages, world // stages))


def buckets_and_ring(n: Numbers, p: Program, rank: int, world: int) -> None:
    for size in n["buckets"]:
        p.message("all_reduce", size, Group("world", range(world)))
    for size in n["buckets"] if world > 1 else ():
        p.message("recv", size, peer("ring", (rank - 1) % world), "ring")
        p.message("send", size, peer("ring", (rank + 1) % world))
        p.wait("ring")


def overlapped(n: Numbers, p: Program, rank: int, world: int) -> None:
    times = n["by_ranks"].get(str(world), next(iter(n["by_ranks"].values()))) if "by_ranks" in n else n
    p.compute(times["forward_us"])
    for size in n["buckets"]:
        p.compute(times["backward_us"])
        p.message("all_reduce", size, Group("world", range(world)), "gradients")
    p.wait("gradients")


def spatial(n: Numbers, p: Program, rank: int, world: int) -> None:
    model = strided("model", rank, 1, _SPATIAL_RANKS)
    replicas = strided("dense gradient", rank, _SPATIAL_RANKS, world // _SPATIAL_RANKS)

    def communicate(layer: Numbers) -> None:
        if "halo" in layer:
            for kind in ("send", "recv"):
                for bit in (1, 2):
                    p.message(kind, layer["halo"], peer("halo", rank ^ bit), "halo")
            p.wait("halo")
        for key, kind in (("gather", "all_gather"), ("scatter", "reduce_scatter")):
            if key in layer:
                p.message(kind, layer[key], model)

    for layer in n["forward"]:
        communicate(layer)
        p.compute(layer["us"])
    for layer in n["backward"]:
        p.compute(layer["us"])
        communicate(layer)
        for key, group in (("dense_gradient", replicas), ("gradient", Group("world", range(world)))):
            if key in layer:
                p.message("all_reduce", layer[key], group, "gradients")
    p.wait("gradients")


def embeddings(n: Numbers, p: Program, rank: int, world: int) -> None:
    everyone = Group("world", range(world))
    p.compute(n["embedding_us"])
    p.message("all_to_all", n["exchanged"] // world, everyone)
    for part in ("top", "bottom"):
        p.compute(sum(n[f"until_{part}_gradient_us"]))
        p.message("all_reduce", n[f"{part}_gradient"], everyone, "gradients")
    p.message("all_to_all", n["exchanged"] // world, everyone)
    p.compute(n["embedding_backward_us"])
    p.wait("gradients")


def ranks_per_replica(n: Numbers) -> int:
    """The number of ranks must be a multiple of this."""
    if n["pattern"] == "spatial":
        return _SPATIAL_RANKS
    return int(n.get("stages", 1) * n.get("shards", 1) * n.get("experts", 1))


PATTERNS: dict[str, Callable[[Numbers, Program, int, int], None]] = {
    pattern.__name__: pattern
    for pattern in (pipeline, one_step, exchange, buckets_and_ring, overlapped, spatial, embeddings)
}
