import runpy
import shlex
from pathlib import Path
from statistics import mean

import pytest

from launcher.backends import BACKEND_NAMES
from launcher.backends.footprint import States, zero_states
from launcher.job.spec import Job
from launcher.plan.hardware import hardware_names, load_hardware
from launcher.plan.memory import layer_activations, micro_batches_in_flight
from launcher.units import GIB
from tests.support.commands import ROOT, call, dry_run, refusal

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/planner.py"))
RUNS = BENCHMARK["read_runs"]()
LLAMA_RUNS = BENCHMARK["read_llama_runs"]("llama_runs.csv")
LARGE = "--preset gpt3-175b --gpus 8 --nodes 128 --hardware a100-80gb"


def plan(*options):
    result = call("plan --json", *options)
    assert result.code == 0, result.err
    return result.json


@pytest.mark.parametrize(
    ("name", "limit"),
    [("korthikanti", 0.035), ("megatron-sc21", 0.07), ("mosaicml", 0.07), ("bloom-176b", 0.07), ("bloom-sweep", 0.07)],
)
def test_step_times_follow_the_published_runs(name, limit):
    assert mean(abs(BENCHMARK["time_error"](run)) for run in RUNS if run.set == name and run.step_time_s) < limit


def test_on_the_published_sweeps_the_pick_is_nearly_the_best():
    slowdowns = BENCHMARK["slowdowns_of_picks"]([*RUNS, *LLAMA_RUNS])
    assert len(slowdowns) >= 5
    assert mean(slowdowns.values()) < 0.05


def test_the_range_of_times_holds_the_published_runs():
    for run in RUNS:
        low, high = run.estimate.step_time_range_s
        assert not run.step_time_s or low <= run.step_time_s <= high


def test_memory_and_verdicts_follow_the_published_runs():
    assert mean(abs(BENCHMARK["memory_error"](run)) for run in RUNS if run.memory_gib) < 0.1
    assert mean(run.estimate.fits for run in RUNS if run.step_time_s) >= 0.95
    assert [run.estimate.fits for run in RUNS if not run.step_time_s] == [False] * 3


# Table 1 of the ZeRO paper, in GB, for 1, 4, 16, 64, 256 and 1,024 ranks.
@pytest.mark.parametrize(
    ("count", "stage", "published"),
    [
        (7.5e9, 1, [120, 52.5, 35.6, 31.4, 30.4, 30.1]),
        (7.5e9, 2, [120, 41.3, 21.6, 16.6, 15.4, 15.1]),
        (7.5e9, 3, [120, 30, 7.5, 1.88, 0.47, 0.12]),
        (128e9, 1, [2048, 896, 608, 536, 518, 513]),
        (128e9, 2, [2048, 704, 368, 284, 263, 257]),
        (128e9, 3, [2048, 512, 128, 32, 8, 2]),
        (1000e9, 1, [16000, 7000, 4750, 4187, 4046, 4011]),
        (1000e9, 2, [16000, 5500, 2875, 2218, 2054, 2013]),
        (1000e9, 3, [16000, 4000, 1000, 250, 62.5, 15.6]),
    ],
)
def test_the_zero_papers_table(count, stage, published):
    ours = [sum(zero_states(count, stage, 4**power, States(2, 2, 12))) / 1e9 for power in range(6)]
    # The paper rounds small figures and truncates large ones.
    assert ours == pytest.approx(published, rel=0.01, abs=0.05)


# Figure 1 of Korthikanti et al., in GiB: the states, and the first stage's activations without and with their savers.
@pytest.mark.parametrize(
    ("layers", "hidden", "heads", "pp", "interleave", "batch", "states", "plain", "saving"),
    [
        (48, 6144, 64, 1, 1, 4, 45.5625, 59.25, 9.5625),
        (96, 12288, 96, 8, 3, 1, 45.5625, 66.84375, 12.3515625),
        (105, 20480, 128, 35, 3, 1, 31.640625, 114.0234375, 23.076171875),
        (128, 25600, 160, 64, 1, 1, 32.958984375, 131.25, 26.5625),
    ],
)
def test_korthikantis_formulas(layers, hidden, heads, pp, interleave, batch, states, plain, saving):
    job = Job(layers=layers, hidden=hidden, heads=heads, seq=2048, mp=8, pp=pp, interleave=interleave, batch=batch)
    job = job.changed(accum=512, attention="plain", dropout=0.1)
    first = job.layout.stages(job.layers)[0]
    in_flight = first.layers * micro_batches_in_flight(job, first) / GIB
    assert in_flight * layer_activations(job, "none") == pytest.approx(plain)
    assert in_flight * layer_activations(job.changed(sequence_parallel=True), "selective") == pytest.approx(saving)
    assert sum(zero_states(12 * hidden**2 * first.layers / 8, 0, 1, States(2, 4, 12))) / GIB == pytest.approx(states)


def test_a_plan_adds_up_and_exits_0_also_if_the_job_does_not_fit():
    found = plan(LARGE, "-m 8 --pp 8 -b 1")
    memory = found["memory_bytes"]
    assert found["fits"]
    assert memory.pop("total") == sum(memory.values())
    assert found["mfu"] == pytest.approx(found["flops_per_step"] / found["step_time_s"] / 1024 / 312e12)
    assert not plan("--preset gpt3-175b --hardware h200")["fits"]
    shown = call("plan", LARGE, "-m 8 --pp 8 -b 1").out
    assert all(text in shown for text in ("activations", "bubble", "█", "MFU", "GPU-hours", "well-tuned"))


@pytest.mark.parametrize("backend", BACKEND_NAMES)
@pytest.mark.parametrize(
    ("saver", "part"),
    [
        ("--zero 3", "total"),
        ("-c 1", "activations"),
        ("--optimizer adamw8bit", "optimizer"),
        ("--offload optimizer", "optimizer"),
        ("--sequence-parallel", "activations"),
    ],
)
def test_each_memory_saver_saves(backend, saver, part):
    options = f"--preset gpt3-6.7b -g 8 -b 1 --hardware a100-80gb --backend {backend}" + " -m 2" * ("sequence" in saver)
    assert plan(options, saver)["memory_bytes"][part] < 0.9 * plan(options)["memory_bytes"][part]


def test_a_slower_network_slows_only_jobs_that_cross_it():
    options = "--preset gpt3-6.7b -g 8 --zero 3 -b 1 --hardware a100-80gb"
    assert plan(options, "--network-gbps 50")["step_time_s"] == plan(options)["step_time_s"]
    assert plan(options, "-n 4 --network-gbps 50")["step_time_s"] > 2 * plan(options, "-n 4")["step_time_s"]


@pytest.mark.wide
def test_every_listed_layout_passes_a_dry_run_with_the_same_estimate():
    layouts = plan("--search --top 0", LARGE)["layouts"]
    times = [layout["step_time_s"] for layout in layouts]
    assert times[1:] == pytest.approx(sorted(times[1:]), rel=1e-5)
    assert times[0] <= 1.05 * times[1]
    assert {layout["backend"] for layout in layouts} == set(BACKEND_NAMES)
    for layout in layouts[:10] + layouts[10::40]:
        result = dry_run(layout["args"])
        assert result["job"]["global_batch"] == 1536
        assert (result["estimate"]["fits"], result["estimate"]["step_time_s"]) == (True, layout["step_time_s"])
    assert dry_run(LARGE, "--auto")["estimate"]["step_time_s"] == times[0]


def test_a_tie_goes_to_the_layout_that_is_simplest_to_run():
    best, *others = plan("--search --top 0 --preset llama3.2-1b -g 8 --hardware h100-80gb")["layouts"]
    assert (best["backend"] != "colossalai", best["mp"], best["pp"]) == (True, 1, 1)
    assert any(row["backend"] == "colossalai" and row["step_time_s"] < 1.05 * best["step_time_s"] for row in others)


def test_the_search_varies_sequence_parallelism_and_interleaving_and_leaves_headroom():
    options = "--search --top 0 --preset llama3.1-405b -g 8 -n 128 --hardware h100-80gb"
    layouts = plan(options)["layouts"]
    assert {row["sequence_parallel"] for row in layouts if row["mp"] > 1} == {True, False}
    assert len({row["interleave"] for row in layouts}) > 2
    assert min(row["headroom"] for row in layouts) >= 0.1
    for row in layouts[:5]:
        assert dry_run(row["args"])["estimate"]["step_time_s"] == row["step_time_s"]
    fixed = plan(options, "--no-sequence-parallel --interleave 1")["layouts"]
    assert {(row["sequence_parallel"], row["interleave"]) for row in fixed} == {(False, 1)}


def test_a_narrow_fit_is_called_that_and_is_picked_only_if_nothing_else_fits():
    options = "--preset gpt3-1.3b --backend fsdp --zero 1 -b 1 --recompute none"
    Path("card.toml").write_text('base = "h100-80gb"')
    needed_gib = 79.6 * (1 - plan(options, "--hardware card.toml")["headroom"])
    Path("card.toml").write_text(f'base = "h100-80gb"\nmemory_gib = {needed_gib / 0.95}')
    assert "Fits narrowly" in call("plan", options, "--hardware card.toml").out
    assert len(plan(options, "--search --hardware card.toml")["layouts"]) == 1


def test_the_search_keeps_what_was_set():
    layouts = plan("--search --top 0 --preset gpt3-13b -g 8 -n 4 --hardware v100 --backend fsdp -m 4 --accum 32 -z")[
        "layouts"
    ]
    assert {(row["backend"], row["mp"], row["accum"], row["zero"] > 0) for row in layouts} == {("fsdp", 4, 32, True)}
    assert dry_run(layouts[0]["args"])["job"]["precision"] == "fp16"
    assert "--precision fp16" in refusal("--hardware v100 --precision bf16")


def test_when_nothing_fits_the_fewest_nodes_that_would_are_given():
    options = "--preset gpt3-175b -g 8 --hardware a100-80gb"
    found = plan("--search", options)
    assert found["layouts"] == []
    assert dry_run(found["args"])["estimate"]["fits"]
    assert all(
        not plan("--search", options, "-n", nodes)["layouts"] for nodes in (2, 3, 4) if nodes < found["fewest_nodes"]
    )
    assert f"--nodes {found['fewest_nodes']}" in refusal(options, "--auto")
    best_there = plan("--search", options, "-n", found["fewest_nodes"])["layouts"][0]
    assert dry_run(found["args"])["estimate"] == dry_run(best_there["args"])["estimate"]


def test_run_refuses_what_clearly_cannot_fit_and_offers_a_change_that_would():
    assert "gptlaunch smoke" in refusal("--preset gpt3-175b", command="run")
    options = "--preset gpt3-6.7b -g 8 -b 16 --hardware a100-80gb --launcher slurm"
    fix = shlex.split(refusal(options, command="run").rpartition("Use ")[2].strip().rstrip("."))
    assert dry_run(options, fix)["estimate"]["fits"]
    assert "--force" in " ".join(dry_run(options)["warnings"])
    assert "may run out of memory" in " ".join(dry_run(options, "--force")["warnings"])


def test_hardware_is_data_and_a_users_file_is_checked():
    assert all(load_hardware(name).peak_tflops > 0 for name in hardware_names())
    Path("mine.toml").write_text('base = "h100-80gb"\nmemory-gib = 20\n', encoding="utf-8-sig")
    assert plan("--preset gpt3-1.3b --hardware h100-80gb")["fits"]
    assert not plan("--preset gpt3-1.3b --hardware mine.toml")["fits"]
    for content, expected in [
        ("memory_gib = 8", "lacks"),
        ("overlap = 2", "up to 1"),
        ("memory_gb = 1", "did you mean"),
    ]:
        Path("mine.toml").write_text(content)
        assert expected in refusal("--hardware mine.toml", command="plan")
    assert "a100-80gb" in refusal("--hardware a100", command="plan")
