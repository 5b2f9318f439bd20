"""The planner beside what our own ranks hold."""

import json

import pytest

from launcher.backends import BACKEND_NAMES
from launcher.units import BYTES
from tests.support.commands import ROOT, call
from tests.support.training import job_of

PROBES = {"module": "tests.support.memory_probes", "before": f"import sys; sys.path.append({str(ROOT)!r})"}


@pytest.mark.wide
@pytest.mark.thinned("full", keep_every=3)
@pytest.mark.parametrize("backend", BACKEND_NAMES)
@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("model", ["", pytest.param("--arch llama --kv-heads 2", marks=pytest.mark.full)])
def test_predicted_states_are_what_the_ranks_hold(train, backend, zero, model, record_property):
    options = f"-l 12 -h 128 -q 8 -b 1 --accum 2 -s 2 -g 2 --eval-steps 0 --no-save --backend {backend} --zero {zero}"
    options += f" {model}"
    folder, predicted = train(options, **PROBES), call("plan --json", options).json["memory_bytes"]
    rank = folder.read_status()["ranks"][0]
    # FSDP's sharded parameters are its master weights.
    parameters = rank["parameters_held"] * (4 if backend == "fsdp" else BYTES[job_of(folder).precision])
    optimizer = rank["optimizer_state_bytes"] + rank["master_weight_bytes"] * (backend != "fsdp")
    stays_gathered = predicted["gathered"] * (backend == "fsdp" and zero < 3)
    gradients = int((folder.path / "measured-0").read_text()) - parameters - optimizer - stays_gathered
    if (backend, zero) == ("deepspeed", 3):
        # Its reduction bucket is never freed. The planner counts that among the buffers.
        gradients -= (
            4 * json.loads((folder.path / "ds_config.json").read_text())["zero_optimization"]["reduce_bucket_size"]
        )
    held = {"parameters": parameters, "gradients": gradients, "optimizer": optimizer}
    record_property("ratios", {part: predicted[part] / size for part, size in held.items()})
    assert {part: predicted[part] for part in held} == pytest.approx(held, rel=0.05)


@pytest.mark.wide
@pytest.mark.parametrize(
    "model",
    [
        "--preset gpt3-175b -l 8 -m 8 -c 1",
        pytest.param("--preset llama3.1-405b -l 4 -m 16 --sequence-parallel", marks=pytest.mark.full),
        pytest.param("--preset gpt3-175b -m 8 -c 1", marks=pytest.mark.full),
        pytest.param("--preset llama3.1-405b -m 8 -c 1", marks=pytest.mark.full),
    ],
)
def test_the_predicted_peak_of_a_large_model(model, record_property):
    options = f"--json {model} -n 128 -g 8 --backend fsdp --zero 3 -b 2 --accum 1 --hardware a100-80gb"
    predicted, found = call("plan", options).json["memory_bytes"], call("rehearse", options).json["memory_bytes"]
    tensors = predicted["total"] - predicted["runtime"] - predicted["allocator"]
    peak = found["total"] - found["workspaces"]
    record_property("bytes", [tensors, peak])
    assert tensors == pytest.approx(peak, rel=0.1)


@pytest.mark.full
@pytest.mark.parametrize("preset", ["llama3.2-1b", "qwen2.5-7b"], ids=["tied", "untied"])
def test_zero_2s_sums_count_from_the_first_full_bucket(preset):
    options = f"--json --preset {preset} -l 8 -g 1 --zero 2 --seq 2048 -b 8 --accum 1 --hardware h100-80gb"
    predicted, found = call("plan", options).json["memory_bytes"], call("rehearse", options).json["memory_bytes"]
    tensors = predicted["total"] - predicted["runtime"] - predicted["allocator"]
    assert tensors == pytest.approx(found["total"] - found["workspaces"], rel=0.03)


# These peaks were measured on an H100, in GiB.
@pytest.mark.parametrize(
    ("options", "measured"),
    [
        ("--preset gpt2-medium --batch 8 --zero 2 --precision fp16", 12.49),
        ("--preset gpt2-medium --batch 8 --backend fsdp --zero 3 --recompute full", 6.31),
        ("--preset llama3.2-1b --seq 2048 --batch 2 --zero 2 --offload optimizer", 14.67),
        ("--preset llama3.2-1b --seq 2048 --batch 2 --zero 1 --optimizer adamw8bit", 20.83),
        ("--preset llama3.2-1b --seq 2048 --batch 2 --backend fsdp --zero 1", 27.70),
    ],
)
def test_the_predicted_peak_is_a_real_cards(options, measured):
    predicted = call("plan --json --hardware h100-80gb --gpus 1 --accum 2", options).json["memory_bytes"]
    assert (predicted["total"] - predicted["runtime"] - predicted["allocator"]) / 2**30 == pytest.approx(
        measured, rel=0.03
    )
