"""Defines the schedules of the reference proxies. Each takes a preset's numbers, and writes one rank's iteration."""

from collections.abc import Callable, Mapping
from typing import Any

from launcher.proxy.program import Group, Program, peer, strided

Numbers = Mapping[str, Any]
_SPATIAL_RANKS = 4
# The published times are for a layer that is split this many ways.
_TIMED_SHARDS = 4


def _layers_per_stage(numbers: Numbers) -> int:
    return int(numbers.get("layers", numbers["stages"]) // numbers["stages"])


def _stage_work(numbers: Numbers, program: Program, direction: str) -> None:
    if "experts" in numbers:
        program.compute(_layers_per_stage(numbers) * numbers[f"{direction}_us"])
        program.compute(_layers_per_stage(numbers) * (numbers[f"expert_{direction}_us"] // numbers["experts"]))
    else:
        program.compute(_layers_per_stage(numbers) * numbers[f"{direction}_us"] * _TIMED_SHARDS / numbers["shards"])


def _stage_collectives(numbers: Numbers, program: Program, rank: int) -> None:
    for _ in range(2 * _layers_per_stage(numbers)):
        if "experts" in numbers:
            program.message(
                "all_to_all",
                numbers["activation"] // numbers["experts"],
                strided("expert", rank, numbers["stages"], numbers["experts"]),
            )
        else:
            program.message(
                "all_reduce", numbers["activation"], strided("tensor", rank, numbers["stages"], numbers["shards"])
            )


def pipeline(numbers: Numbers, program: Program, rank: int, world: int) -> None:
    """Write all forward passes, then all backward passes, and then the reduction of the gradients."""
    stages, layers = numbers["stages"], _layers_per_stage(numbers)
    for direction, step in (("forward", 1), ("backward", -1)):
        receives = 0 <= rank % stages - step < stages
        sends = 0 <= rank % stages + step < stages
        for _ in range(numbers.get("micro_batches", 2 * stages)):
            if receives:
                program.message("recv", numbers["activation"], peer("pipeline", rank - step))
            program.wait(direction)
            _stage_work(numbers, program, direction)
            if sends:
                program.message("send", numbers["activation"], peer("pipeline", rank + step), direction)
            _stage_collectives(numbers, program, rank)
        program.wait(direction)
    replica = ranks_per_replica(numbers)
    replicas = strided("expert gradient" if "experts" in numbers else "data", rank, replica, world // replica)
    if "experts" in numbers:
        program.message("all_reduce", layers * numbers["expert_parameters"] // numbers["experts"], replicas)
        program.message(
            "all_reduce", layers * numbers["layer_parameters"], strided("data", rank, stages, world // stages)
        )
    else:
        program.message("all_reduce", layers * numbers["layer_parameters"] // numbers["shards"], replicas)


def one_step(numbers: Numbers, program: Program, rank: int, world: int) -> None:
    """Write one step of paired stages, in which the even one goes forward while the odd one goes backward."""
    partner = peer("pipeline", rank ^ 1)
    program.message("recv", numbers["activation"], partner, "swap")
    _stage_work(numbers, program, "backward" if rank % 2 else "forward")
    _stage_collectives(numbers, program, rank)
    program.message("send", numbers["activation"], partner, "swap")
    program.wait("swap")


def exchange(numbers: Numbers, program: Program, rank: int, world: int) -> None:
    stages, stage = numbers["stages"], rank % numbers["stages"]
    for step in (1, -1):
        for _ in range(numbers["micro_batches"]):
            for kind, offset in (("send", step), ("recv", -step)):
                if 0 <= stage + offset < stages:
                    program.message(kind, numbers["activation"], peer("pipeline", rank + offset), "pass")
            program.wait("pass")
    layers = [numbers["first_layer"], *[numbers["middle_layer"]] * (numbers["layers"] - 2), numbers["last_layer"]]
    if world <= stages:
        return
    first = stage * _layers_per_stage(numbers)
    for size in layers[first : first + _layers_per_stage(numbers)]:
        program.message("all_reduce", size, strided("data", rank, stages, world // stages))


def buckets_and_ring(numbers: Numbers, program: Program, rank: int, world: int) -> None:
    for size in numbers["buckets"]:
        program.message("all_reduce", size, Group("world", range(world)))
    if world == 1:
        return
    for size in numbers["buckets"]:
        program.message("recv", size, peer("ring", (rank - 1) % world), "ring")
        program.message("send", size, peer("ring", (rank + 1) % world))
        program.wait("ring")


def overlapped(numbers: Numbers, program: Program, rank: int, world: int) -> None:
    times = numbers
    if "by_ranks" in numbers:
        smallest = next(iter(numbers["by_ranks"].values()))
        times = numbers["by_ranks"].get(str(world), smallest)
    program.compute(times["forward_us"])
    for size in numbers["buckets"]:
        program.compute(times["backward_us"])
        program.message("all_reduce", size, Group("world", range(world)), "gradients")
    program.wait("gradients")


def spatial(numbers: Numbers, program: Program, rank: int, world: int) -> None:
    model = strided("model", rank, 1, _SPATIAL_RANKS)
    replicas = strided("dense gradient", rank, _SPATIAL_RANKS, world // _SPATIAL_RANKS)

    def communicate(layer: Numbers) -> None:
        if "halo" in layer:
            for kind in ("send", "recv"):
                for bit in (1, 2):
                    program.message(kind, layer["halo"], peer("halo", rank ^ bit), "halo")
            program.wait("halo")
        for key, kind in (("gather", "all_gather"), ("scatter", "reduce_scatter")):
            if key in layer:
                program.message(kind, layer[key], model)

    for layer in numbers["forward"]:
        communicate(layer)
        program.compute(layer["us"])
    for layer in numbers["backward"]:
        program.compute(layer["us"])
        communicate(layer)
        for key, group in (("dense_gradient", replicas), ("gradient", Group("world", range(world)))):
            if key in layer:
                program.message("all_reduce", layer[key], group, "gradients")
    program.wait("gradients")


def embeddings(numbers: Numbers, program: Program, rank: int, world: int) -> None:
    everyone = Group("world", range(world))
    program.compute(numbers["embedding_us"])
    program.message("all_to_all", numbers["exchanged"] // world, everyone)
    for part in ("top", "bottom"):
        program.compute(sum(numbers[f"until_{part}_gradient_us"]))
        program.message("all_reduce", numbers[f"{part}_gradient"], everyone, "gradients")
    program.message("all_to_all", numbers["exchanged"] // world, everyone)
    program.compute(numbers["embedding_backward_us"])
    program.wait("gradients")


def ranks_per_replica(numbers: Numbers) -> int:
    """Return the ranks in one replica of the model. The number of ranks must be a multiple of this."""
    if numbers["pattern"] == "spatial":
        return _SPATIAL_RANKS
    return int(numbers.get("stages", 1) * numbers.get("shards", 1) * numbers.get("experts", 1))


PATTERNS: dict[str, Callable[[Numbers, Program, int, int], None]] = {
    pattern.__name__: pattern
    for pattern in (pipeline, one_step, exchange, buckets_and_ring, overlapped, spatial, embeddings)
}
