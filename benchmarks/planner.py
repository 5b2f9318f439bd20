"""The planner's predictions beside published runs: its error table, cross-validated, and the plot in the docs.

`--fit` also prints the constants that fit all the rows best, for presets/hardware/.
"""

import csv
import sys
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from launcher.job.options import OPTIONS
from launcher.job.settings import Settings, Source
from launcher.job.sources import read_preset
from launcher.job.spec import Job
from launcher.plan.estimate import ROOMY, Estimate, estimate
from launcher.plan.hardware import Hardware, load_hardware
from launcher.plan.search import place_of_best
from launcher.plan.timing import step_seconds
from launcher.rules.resolve import resolve
from launcher.units import GIB

HERE = Path(__file__).parent
# ColossalAI's hybrid plugin has Megatron-LM's schedules.
BACKEND_NAMES = {
    "korthikanti": "colossalai",
    "megatron-sc21": "colossalai",
    "mosaicml": "fsdp",
    "nanotron": "colossalai",
    "fms-fsdp": "fsdp",
    "nemo": "fsdp",
    "automodel": "fsdp",
    "megatron-moe": "fsdp",
}
BLOOM_NETWORK_GBPS = 400
# Each constant with its bounds. The H100 has two of its own, and shares the others.
A100 = {
    "matmul_efficiency": (0.3, 1),
    "matmul_knee": (0, 1000),
    "attention_efficiency": (0.1, 1),
    "memory_efficiency": (0.2, 1),
    "link_efficiency": (0.2, 1),
    "network_efficiency": (0.2, 1),
    "overlap": (0, 1),
}
H100 = ("matmul_efficiency", "attention_efficiency")
FOLDS = 5


class Run(NamedTuple):
    set: str
    job: Job
    hardware: Hardware
    step_time_s: float | None
    memory_gib: float | None

    @property
    def source(self) -> str:
        return self.set.partition("-")[0]

    @property
    def estimate(self) -> Estimate:
        return estimate(self.job, self.hardware)


def read_runs() -> list[Run]:
    runs = []
    with (HERE / "published_runs.csv").open() as file:
        for row in csv.DictReader(file):
            flags = {name: value for name, value in row.items() if name in OPTIONS and name != "model"}
            flags |= {"gpus": 8, "nodes": int(row["gpus"]) // 8, "backend": BACKEND_NAMES.get(row["set"], "deepspeed")}
            job, problems, *_ = resolve(Settings([Source(row["set"], "flags", flags)]))
            assert not problems, problems
            hardware = load_hardware(row["hardware"])
            if row["set"].startswith("bloom"):
                hardware = hardware._replace(network_gbps=BLOOM_NETWORK_GBPS)
            # These runs were made by other trainers.
            job = job.changed(script=row["set"])
            memory = None if row["memory_gib"] in ("", "oom") else float(row["memory_gib"])
            runs.append(Run(row["set"], job, hardware, float(row["step_time_s"] or 0) or None, memory))
    return runs


def read_llama_runs(name: str) -> list[Run]:
    """They are scored, and not fitted. nanotron's table omits two settings, for which its defaults are taken."""
    runs = []
    with (HERE / name).open() as file:
        for row in csv.DictReader(file):
            flags = {name: value for name, value in row.items() if name in OPTIONS and name != "model" and value}
            flags |= {"arch": "llama", "gpus": 8, "nodes": int(row["gpus"]) // 8, "backend": BACKEND_NAMES[row["set"]]}
            presets = [read_preset(row["preset"])] if "preset" in row else []
            job, problems, *_ = resolve(Settings([*presets, Source(row["set"], "flags", flags)]))
            assert not problems, problems
            hardware = load_hardware(row["hardware"])
            hardware = hardware._replace(network_gbps=job.network_gbps or hardware.network_gbps)
            step_time_s = job.global_batch * job.seq / job.world_size / float(row["tokens_per_s_per_gpu"])
            runs.append(Run(row["set"], job, hardware, step_time_s, None))
    return runs


def slowdowns_of_picks(runs: list[Run]) -> dict[str, float]:
    """A sweep is three or more layouts of one job. How much slower was the search's pick of them than the best?"""
    sweeps: dict[str, list[Run]] = {}
    for run in runs:
        job = run.job
        if run.step_time_s:
            size = f"{job.model_spec.parameters / 1e9:.1f}B"
            name = f"{run.set}, {size}, seq {job.seq}, {job.world_size} {run.hardware.name}"
            sweeps.setdefault(name, []).append(run)
    slowdowns = {}
    for name, sweep in sweeps.items():
        if len(sweep) < 3:
            continue
        roomy = [run for run in sweep if run.estimate.fullness <= ROOMY] or sweep
        # A sweep's global batches can differ a little, so its times are compared for each sequence.
        estimates = [for_each_sequence(run.estimate) for run in roomy]
        order = sorted(range(len(roomy)), key=lambda index: estimates[index].step_time_s)
        pick = roomy[order[place_of_best([estimates[index] for index in order])]]
        best_s = min(run.step_time_s / run.job.global_batch for run in sweep)
        slowdowns[name] = pick.step_time_s / pick.job.global_batch / best_s - 1
    return slowdowns


def for_each_sequence(whole: Estimate) -> Estimate:
    return whole._replace(seconds={"all": whole.step_time_s / whole.job.global_batch})


def print_unfitted_runs(llama_runs: list[Run]) -> None:
    print("\n| set | rows | median error | within the range |\n|---|---|---|---|")
    for name in dict.fromkeys(run.set for run in llama_runs):
        own = [run for run in llama_runs if run.set == name]
        ranges = [run.estimate.step_time_range_s for run in own]
        within = sum(low <= run.step_time_s <= high for run, (low, high) in zip(own, ranges, strict=True))
        print(f"| {name} | {len(own)} | {median(map(time_error, own)):+.0%} | {within} |")


def print_picks(runs: list[Run]) -> None:
    slowdowns = slowdowns_of_picks(runs)
    print(f"\nThe pick is slower than the best measured layout by {mean(slowdowns.values()):.1%} on average:")
    for name, slowdown in slowdowns.items():
        print(f"  {slowdown:5.1%}  {name}")


def time_error(run: Run, constants: list[float] | None = None) -> float:
    hardware = run.hardware
    if constants is not None:
        own = dict(zip(H100, constants[len(A100) :], strict=True)) if hardware.name.startswith("h100") else {}
        hardware = hardware._replace(**dict(zip(A100, constants, strict=False)) | own)
    return sum(step_seconds(run.job, hardware).values()) / run.step_time_s - 1


def memory_error(run: Run) -> float:
    return sum(run.estimate.memory.parts.values()) / GIB / run.memory_gib - 1


def fit(runs: list[Run]) -> list[float]:
    """Starts from the middle of the bounds, so that no held-out row leaks in through the shipped constants."""
    from scipy.optimize import least_squares

    low, high = zip(*A100.values(), *(A100[name] for name in H100), strict=True)
    start = [(a + b) / 2 for a, b in zip(low, high, strict=True)]
    # Each source is one cluster and one trainer, so each counts the same however many rows it has.
    weights = [sum(other.source == run.source for other in runs) ** -0.5 for run in runs]

    def residuals(constants: list[float]) -> list[float]:
        return [weight * time_error(run, list(constants)) for run, weight in zip(runs, weights, strict=True)]

    return list(
        least_squares(residuals, start, bounds=(low, high), x_scale=high, loss="soft_l1", f_scale=0.02, ftol=1e-4).x
    )


def held_out_errors(runs: list[Run], groups: list[object]) -> list[float]:
    fitted = {group: fit([run for run, own in zip(runs, groups, strict=True) if own != group]) for group in set(groups)}
    return [time_error(run, fitted[group]) for run, group in zip(runs, groups, strict=True)]


def print_table(runs: list[Run]) -> None:
    timed = [run for run in runs if run.step_time_s]
    columns = [
        [time_error(run) for run in timed],
        held_out_errors(timed, [index % FOLDS for index in range(len(timed))]),
        held_out_errors(timed, [run.source for run in timed]),
    ]
    print(f"| set | rows | mean error | largest | {FOLDS}-fold | its source left out |\n|---|---|---|---|---|---|")
    for name in dict.fromkeys(run.set for run in timed):
        shipped, *others = (
            [abs(e) for e, run in zip(errors, timed, strict=True) if run.set == name] for errors in columns
        )
        print(
            f"| {name} | {len(shipped)} | "
            + " | ".join(f"{x:.1%}" for x in (mean(shipped), max(shipped), *map(mean, others)))
            + " |"
        )
    errors = [abs(memory_error(run)) for run in runs if run.memory_gib]
    failed = [run for run in runs if not run.step_time_s]
    print(f"\nMemory: mean error {mean(errors):.1%}, largest {max(errors):.1%}, on {len(errors)} rows.")
    print(f"Said to fit: {sum(run.estimate.fits for run in timed)} of the {len(timed)} rows that ran, ", end="")
    print(f"and {sum(run.estimate.fits for run in failed)} of the {len(failed)} that ran out of memory.")


def plot(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    time, memory = figure.subplots(1, 2)
    for index, name in enumerate(dict.fromkeys(run.set for run in runs)):
        style = {"label": name, "color": f"C{index}", "marker": "os^Dv"[index], "s": 22, "alpha": 0.8}
        own = [run for run in runs if run.set == name and run.step_time_s]
        time.scatter([run.step_time_s for run in own], [run.estimate.step_time_s for run in own], **style)
        own = [run for run in own if run.memory_gib]
        memory.scatter(
            [run.memory_gib for run in own], [run.memory_gib * (1 + memory_error(run)) for run in own], **style
        )
    time.set(xscale="log", yscale="log", title="Step time", xlabel="published (s)", ylabel="predicted (s)")
    memory.set(title="Memory of the fullest GPU", xlabel="published (GiB)", ylabel="predicted (GiB)")
    for axes, ends in ((time, (0.3, 200)), (memory, (35, 82))):
        axes.plot(ends, ends, color="grey", linewidth=0.8, zorder=0)
    time.legend()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    published = read_runs()
    if "--fit" in sys.argv:
        best = fit([run for run in published if run.step_time_s])
        for label, value in zip([*A100, *(f"h100: {name}" for name in H100)], best, strict=True):
            print(f"{label} = {value:.3g}")
    print_table(published)
    llama_runs = read_llama_runs("llama_runs.csv")
    print_unfitted_runs(llama_runs + read_llama_runs("expert_and_context_runs.csv"))
    print_picks(published + llama_runs)
    plot(published, HERE.parent / "docs" / "planner.png")
