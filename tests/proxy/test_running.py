import json
import os
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from launcher.job.settings import Settings, Source
from launcher.job.spec import PROXY
from launcher.proxy.results import bus_bytes
from launcher.proxy.spec import Spec, read_numbers
from launcher.runner.probe_job import probe_request
from tests.support.commands import ROOT, call, real

SMALL = {
    "gpt3": (8, {"pp": 2, "mp": 2, "accum": 3}),
    "gpt3-moe": (8, {"pp": 2, "experts": 2}),
    "gpt3-one-step": (8, {"pp": 2}),
    "gpt3-moe-one-step": (8, {"pp": 2, "experts": 4}),
    "gpt2-large": (8, {}),
    "bert-large": (4, {"pp": 2}),
    "resnet50": (3, {}),
    "resnet152": (2, {}),
    "resnet152-scal": (2, {}),
    "cosmoflow": (8, {}),
    "dlrm": (3, {}),
}


def play(train, name, scale=1e-4, before=""):
    world, shaping = SMALL[name]
    spec = Spec(name, read_numbers(name, shaping), world, scale, 1, 2, True)
    request = probe_request(Settings([Source("", "flags", {"gpus": world})]), {}, PROXY, probe=spec._asdict())
    return train.launch(request, module=PROXY, before=before)


@pytest.mark.wide
@pytest.mark.parametrize("name", SMALL)
def test_each_proxy_really_runs_and_delivers_the_right_values(train, name):
    folder, codes = play(train, name)
    assert not any(codes), folder.rank_log(0).read_text()
    found = json.loads((folder.path / "proxy.json").read_text())
    assert found["messages_checked"] == sum(op["count"] for rank in found["ranks"] for op in rank["ops"].values()) > 0
    assert found["iteration_s"]["p95"] >= found["iteration_s"]["median"] >= max(r["compute_s"] for r in found["ranks"])


def test_checking_notices_a_wrong_value(train):
    broken = (
        "import functools, torch.distributed as d\nd.all_reduce = functools.partial(d.all_reduce, op=d.ReduceOp.MAX)"
    )
    folder, codes = play(train, "dlrm", before=broken)
    assert 1 in codes
    assert "delivered wrong values" in folder.rank_log(codes.index(1)).read_text()


def test_a_slow_rank_is_named_as_a_straggler(train):
    slow = "import os, time\nsleep = time.sleep\ntime.sleep = lambda s: sleep(s + 0.1 * (os.environ['RANK'] == '2'))"
    assert json.loads((play(train, "dlrm", before=slow)[0].path / "proxy.json").read_text())["stragglers"] == [2]


@pytest.mark.full
def test_the_command_rehearses_a_job_and_writes_a_timeline():
    Path("launcher.py").write_text("raise SystemExit('the wrong launcher')\n")
    options = "proxy job --json -g 2 --backend fsdp --zero 3 -q 32 --iterations 3"
    result = real(options, "--check --out run")
    assert result.code == 0, result.err
    assert [rank["ops"] for rank in result.json["ranks"]] == [
        rank["ops"] for rank in call(options, "--dry-run").json["ranks"]
    ]
    assert {row["kind"] for row in result.json["messages"] if row["bus_gb_s"] > 0} == {"all_gather", "reduce_scatter"}
    spans = [event for event in json.loads(Path("run/timeline.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {(span["pid"], span["name"]) for span in spans} >= {(0, "compute"), (1, "all_gather shard")}
    assert all(span["dur"] >= 0 for span in spans)


def test_bus_bandwidth_is_counted_as_nccl_counts_it():
    assert [bus_bytes(kind, 100, 4) for kind in ("all_reduce", "all_gather", "reduce_scatter")] == [150, 300, 75]


@pytest.mark.wide
@pytest.mark.thinned("full", keep_every=3)
@pytest.mark.parametrize(
    "layout",
    [
        "--backend fsdp -g 2 --zero 3",
        "--backend fsdp -g 2 --zero 1",
        "--backend fsdp -g 4 -m 2 --zero 3 -c 2",
        "--backend fsdp -g 4 --zero 2 --shard-size 2",
        "--backend fsdp -g 2 -m 2 --sequence-parallel -c 1",
        "--backend fsdp -g 2 -m 2",
        "--backend fsdp -g 2 -m 2 --sequence-parallel -c 1 --arch llama --kv-heads 1 --qk-norm",
        "--backend fsdp -g 2 --pp 2 --arch llama",
        "--backend fsdp -g 4 --pp 4 --accum 4",
        "--backend fsdp -g 8 -m 2 --pp 2 --interleave 2",
    ],
)
def test_a_jobs_proxy_passes_the_bytes_that_real_training_does(train, layout, record_property):
    options = f"-l 4 -h 64 -e 4 -q 32 --accum 2 {layout}"
    folder = train(options, module="tests.support.traffic_probe", before=f"import sys; sys.path.append({str(ROOT)!r})")
    for rank, planned in enumerate(call("proxy job --dry-run --json", options).json["ranks"]):
        recorded = json.loads((folder.path / f"traffic-{rank}").read_text())
        # The gradient norm's few bytes are no part of the schedule.
        recorded = {kind: size for kind, size in recorded.items() if size > 16}
        ours = {kind: op["bytes"] for kind, op in planned["ops"].items() if op["count"]}
        assert ours == pytest.approx(recorded, rel=0.05)
        record_property("error", max(abs(ours[kind] / size - 1) for kind, size in recorded.items()))


@pytest.mark.wide
@pytest.mark.thinned("full", keep_every=3)
@pytest.mark.parametrize(
    "layout",
    [
        "-g 2 --cp 2 --recompute selective",
        "-g 4 --cp 2 -m 2 --sequence-parallel -c 1 --arch llama --kv-heads 2 --experts 4",
        "-g 2 --ep 2 --experts 4",
        "-g 4 --ep 2 --zero 3 -c 2 --arch llama --experts 4 --top-k 3",
        "-g 4 --ep 2 -m 2 --zero 0 --arch llama --experts 6 --expert-ffn 90",
        "-g 8 --ep 2 -m 2 --pp 2 --sequence-parallel --arch llama --experts 4",
    ],
)
def test_a_proxy_of_experts_or_context_passes_the_mean_ranks_bytes(train, layout, record_property):
    """How many rows a single rank gets depends on the router."""
    options = f"-l 4 -h 64 -e 4 -q 32 --accum 2 --backend fsdp {layout}"
    folder = train(options, module="tests.support.traffic_probe", before=f"import sys; sys.path.append({str(ROOT)!r})")
    ours, recorded = Counter(), Counter()
    for rank, planned in enumerate(call("proxy job --dry-run --json", options).json["ranks"]):
        ours += {kind: op["bytes"] for kind, op in planned["ops"].items()}
        sent = json.loads((folder.path / f"traffic-{rank}").read_text())
        recorded += {kind: size for kind, size in sent.items() if size > 16}
    assert "all_to_all" in recorded
    assert dict(ours) == pytest.approx(dict(recorded), rel=0.05)
    record_property("error", max(abs(ours[kind] / size - 1) for kind, size in recorded.items()))


@pytest.mark.full
def test_calibrate_writes_hardware_that_plan_reads():
    result = real("calibrate --json --out mine.toml")
    assert result.code == 0, result.err
    assert (result.json["not_measured"], os.listdir()) == (["network"], ["mine.toml"])
    planned = call("plan --json -g 2 --hardware mine.toml").json
    assert (planned["hardware"], planned["job"]["device"]) == ("mine", "cpu")
    assert planned["step_time_s"] != call("plan --json -g 2").json["step_time_s"]
    assert "exists" in call("calibrate --out mine.toml").err
    speed = tomllib.loads(Path("mine.toml").read_text())["optimizer_gb_s"]
    assert planned["time_s"]["optimizer"] == pytest.approx(34 * planned["parameters"] / 2 / (1e9 * speed))
