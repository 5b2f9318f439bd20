"""Describes a proxy in full. The description reaches the ranks as the job's `probe`, and gives each its program."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from launcher.divisibility import multiples_around
from launcher.job.sources import parse_toml, presets_folder
from launcher.job.spec import Job
from launcher.layout import Layout
from launcher.plan.hardware import Hardware
from launcher.problems import Fix, Problem, Refusal, brief, flag, nearest
from launcher.proxy.from_job import write_job
from launcher.proxy.patterns import PATTERNS, ranks_per_replica
from launcher.proxy.program import Op, Program

# The options that reshape a reference proxy, and the numbers that they set.
SHAPING = {"pp": "stages", "mp": "shards", "layers": "layers", "accum": "micro_batches", "experts": "experts"}
# What a pattern takes although its presets need not set it.
_OPTIONAL_NUMBERS = {"pipeline": ("layers", "micro_batches"), "one_step": ("layers",)}
MAX_OPERATIONS = 2_000_000


class Spec(NamedTuple):
    name: str
    # A preset's numbers; for `job`, the job and the hardware.
    numbers: dict[str, Any]
    world_size: int
    scale: float
    warmup: int
    iterations: int
    checks_values: bool

    @classmethod
    def of(cls, job: Job) -> "Spec":
        return cls(**job.probe)

    def program(self, rank: int) -> list[Op]:
        program = Program(self.scale)
        if self.name == "job":
            write_job(Job.from_json(self.numbers["job"]), Hardware(*self.numbers["hardware"]), program, rank)
        else:
            PATTERNS[self.numbers["pattern"]](self.numbers, program, rank, self.world_size)
        return program.ops

    def first_rank_like(self, rank: int) -> int:
        """Return the first rank of this rank's stage.

        The ranks of one stage send equally much, so a tally of any number of ranks needs only one program per stage.
        """
        if self.name == "job":
            grid = Layout(gpus=self.world_size, pp=self.numbers["job"]["pp"])
            return grid.pipeline.coordinate(rank) * grid.ranks_per_stage
        return rank % int(self.numbers.get("stages", 1))


def proxy_names() -> list[str]:
    return sorted(path.stem for path in (presets_folder() / "proxies").glob("*.toml"))


def read_numbers(name: str, shaping: Mapping[str, int]) -> dict[str, Any]:
    if name not in proxy_names():
        known = [*proxy_names(), "job"]
        raise Refusal(f"There is no proxy {brief(name)}{nearest(name, known)}. There are {', '.join(known)}.")
    path = presets_folder() / "proxies" / f"{name}.toml"
    numbers = parse_toml(path.read_text(), path)
    takes = {*numbers, *_OPTIONAL_NUMBERS.get(numbers["pattern"], ())}
    if unused := [flag(option) for option in shaping if SHAPING[option] not in takes]:
        raise Refusal(f"The proxy {name} has no use for {', '.join(unused)}. Leave it out.")
    return numbers | {SHAPING[option]: value for option, value in shaping.items()}


def check_numbers(spec: Spec, gpus: int) -> Iterator[Problem]:
    numbers, world, stages = spec.numbers, spec.world_size, spec.numbers.get("stages", 1)

    def as_ranks(count: int) -> Fix:
        preferred = gpus if world > gpus else 8
        per_node = next(size for size in (preferred, 8, 4, 2, 1) if count % size == 0 or count < size)
        return {"gpus": min(count, per_node), "nodes": max(1, count // per_node)}

    if "by_ranks" in numbers:
        sizes = [int(size) for size in numbers["by_ranks"]]
        # A proxy that is scaled down may stand in for its smallest size on fewer ranks.
        if world not in sizes and not (spec.scale < 1 and world < sizes[0]):
            closest = sorted(sizes, key=lambda size: abs(size - world))[:2]
            message = (
                f"{spec.name} has timings for {', '.join(map(str, sizes))} ranks, or fewer with --scale, not {world}."
            )
            yield Problem(message, tuple(map(as_ranks, sorted(closest))))
    elif world % (unit := ranks_per_replica(numbers)):
        factors = " x ".join(
            f"{flag(o)} {numbers[SHAPING[o]]}" for o in ("pp", "mp", "experts") if SHAPING[o] in numbers
        )
        counts = multiples_around(world, unit)
        message = f"{spec.name} needs a multiple of {unit} ranks"
        if factors:
            message += f" ({factors})"
        message += f", such as {' or '.join(map(str, counts))}, not {world}."
        yield Problem(message, tuple(map(as_ranks, counts)))
    if numbers["pattern"] == "one_step" and stages % 2:
        yield Problem(f"{spec.name} pairs its stages up, and --pp {stages} is odd.", ({"pp": stages + 1},))
    layers = numbers.get("layers", stages)
    least = 2 if numbers["pattern"] == "exchange" else 1
    if layers % stages or layers < least:
        counts = [count for count in (*multiples_around(layers, stages), 2 * stages) if count >= least][:2]
        yield Problem(f"--layers {layers} does not fill {stages} stages evenly.", tuple({"layers": c} for c in counts))
    elif 6 * layers * numbers.get("micro_batches", 2 * stages) > MAX_OPERATIONS:
        yield Problem(
            f"{spec.name} would have more than the limit of {MAX_OPERATIONS:,} operations. Lower --accum or --layers."
        )
