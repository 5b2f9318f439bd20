"""What makes training fast must leave its results alone. How fast it is, the benchmarks say."""

import json

import pytest
import torch

from launcher.backends import BACKEND_NAMES
from launcher.job.spec import Job
from launcher.store.run.folder import RunFolder
from launcher.worker import cpu
from tests.support.commands import TINY, call, dry_run, refusal
from tests.support.training import LLAMAS, PARITY, losses

COUNT_GRAPHS = """
import torch, launcher.worker.trainer as t
from torch._dynamo.utils import counters
after_step = t.Trainer._after_step
def show(self, is_first):
    print("GRAPHS", counters["stats"]["unique_graphs"], flush=True)
    return after_step(self, is_first)
t.Trainer._after_step = show
"""


def noted(folder, word):
    return [int(line.split()[1]) for line in folder.rank_log(0).read_text().splitlines() if line.startswith(word)]


def slow(*options):
    return [pytest.param(option, marks=pytest.mark.full) for option in options]


@pytest.mark.parametrize(
    "options",
    [
        "--backend deepspeed -g 2",
        "--backend colossalai -g 2 --zero 2",
        *slow(
            "--backend fsdp -g 2 --zero 3",
            "--backend deepspeed -g 2 --zero 2 -c 1",
            "--backend deepspeed -g 2 --pp 2 --precision fp16",
            "--backend deepspeed -g 2 -m 2 --sequence-parallel",
            "--backend fsdp -g 2 -m 2 --recompute selective",
            "--backend fsdp -g 2 --pp 2 --interleave 2 -c 2",
            "--backend fsdp -g 2 --precision fp32 --attention plain --offload all",
            "--backend colossalai -g 2 --zero 0",
            "--backend colossalai -g 4 --pp 2 -m 2",
        ),
    ],
)
@pytest.mark.full
def test_a_compiled_job_follows_the_reference_and_compiles_once(train, options):
    found, limit = train.differences(f"--compile --out run {options}", before=COUNT_GRAPHS)
    assert found.loss <= limit.loss
    assert found.grad_norm <= limit.grad_norm
    assert set(noted(RunFolder("run"), "GRAPHS")) in ({1}, {2})


@pytest.mark.full
@pytest.mark.parametrize(
    ("llama", "options"),
    [
        ("mistral", "--backend deepspeed -g 2 -c 1"),
        ("qwen2", "--backend fsdp -g 2 -m 2 --sequence-parallel"),
        ("qwen3", "--backend colossalai -g 2 --pp 2 --recompute selective"),
    ],
)
def test_a_compiled_llama_follows_the_reference_and_does_not_compile_again(train, llama, options):
    base = f"{PARITY} {LLAMAS[llama]} -s 4 --eval-steps 0"
    found, limit = train.differences(f"--compile --out run {options}", base, before=COUNT_GRAPHS)
    assert found.loss <= limit.loss
    assert found.grad_norm <= limit.grad_norm
    assert len(set(noted(RunFolder("run"), "GRAPHS"))) == 1


@pytest.mark.full
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_compiling_keeps_the_dropout_masks(train, recompute):
    base = f"{PARITY} --precision fp32 -s 4 --dropout 0.3 --backend fsdp --eval-steps 0 --recompute {recompute}"
    compiled = train(base, "--compile", before=COUNT_GRAPHS)
    assert losses(compiled) == pytest.approx(losses(train(base)), abs=1e-5)
    # The block in one piece, and the loss.
    assert set(noted(compiled, "GRAPHS")) == {2}


def test_compiling_is_refused_where_it_cannot_work(monkeypatch):
    assert "--no-compile" in refusal("--compile --zero 3")
    assert "Gemini" in refusal("--compile --zero 3 --backend colossalai")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "needs a C++ compiler" in refusal("--compile", command="run")


@pytest.mark.full
def test_on_a_cpu_without_bf16_no_product_is_left_to_torchs_slow_loops_also_when_compiled(train):
    spy = """
import torch
torch.ops.mkldnn._is_mkldnn_bf16_supported = lambda: False
import launcher.worker.trainer as t
run = t.Trainer.run
def counted(self):
    run(self)
    with torch.profiler.profile() as profile:
        self.engine.train(torch.zeros(2, 4, 17, dtype=torch.int64))
    def widens(event):
        return event.name == "aten::to" or any(map(widens, event.cpu_children))
    products = [e for e in profile.events() if e.name in ("aten::mm", "aten::addmm", "aten::bmm")]
    print("ALL", len(products), "\\nNARROW", sum(not widens(product) for product in products), flush=True)
t.Trainer.run = counted
"""
    folder = train(PARITY, "-s 1 --eval-steps 0 --backend fsdp --compile", before=spy)
    assert noted(folder, "ALL")[0] > 50
    assert noted(folder, "NARROW") == [0]


@pytest.mark.parametrize("shape", [(700, 40, 300), (40, 700, 300), (300, 40, 700)])
def test_a_tiled_product_is_the_fp32_product_rounded(monkeypatch, shape):
    monkeypatch.setattr(cpu, "_TILE_VALUES", 1000)
    generator = torch.Generator().manual_seed(0)
    # Whole numbers make the sums exact in any order.
    left, right = (torch.randint(-9, 9, size, generator=generator).bfloat16() for size in (shape[1::-1], shape[1:]))
    assert torch.equal(cpu._tiled_product(left.T, right), (left.T.float() @ right.float()).bfloat16())


@pytest.mark.wide
@pytest.mark.thinned("full", keep_every=3)
@pytest.mark.parametrize(
    "options",
    ["--zero 3", "--pp 2", "--backend fsdp --pp 2", "--backend colossalai --zero 3", "--backend fsdp --precision fp32"],
)
def test_the_padding_that_logits_get_on_a_gpu_changes_no_loss(train, options):
    assert [Job(vocab=50257, device="cuda", mp=mp).logit_padding for mp in (1, 2)] == [47, 0]
    as_on_a_gpu = "from launcher.job.spec import Job\nJob.logit_padding = 61"
    found, limit = train.differences(f"-g 2 {options}", before=as_on_a_gpu)
    assert found.loss <= limit.loss
    assert found.grad_norm <= limit.grad_norm


@pytest.mark.wide
@pytest.mark.thinned("full", keep_every=3)
@pytest.mark.parametrize("backend", BACKEND_NAMES)
@pytest.mark.parametrize("zero", [0, 1])
def test_accumulating_sends_no_more_than_one_micro_batch_does(train, backend, zero):
    count = """
import torch, launcher.worker.trainer as t
run = t.Trainer.run
def counted(self):
    with torch.profiler.profile() as profile:
        run(self)
    print("MESSAGES", sum(event.name.startswith("gloo:") for event in profile.events()), flush=True)
t.Trainer.run = counted
"""
    job = f"{TINY} -s 3 -g 2 -b 1 --no-save --eval-steps 0 --backend {backend} --zero {zero}"
    once, four_times = (noted(train(job, "--accum", accum, before=count), "MESSAGES")[0] for accum in (1, 4))
    assert 0 < four_times <= once


def test_a_gpu_job_is_rendered_to_overlap_its_messages_and_pin_what_it_offloads():
    job = "--preset gpt2 --hardware a100-80gb -g 8 --zero 2 --offload optimizer"
    rendered = dry_run(job)
    zero = json.loads(rendered["files"]["ds_config.json"])["zero_optimization"]
    assert zero["overlap_comm"]
    assert zero["offload_optimizer"]["pin_memory"]
    assert zero["reduce_bucket_size"] == rendered["job"]["parameters"] // 8
    assert json.loads(dry_run(job, "--backend colossalai")["files"]["colossalai.json"])["plugin_args"][
        "overlap_communication"
    ]
    assert "GLIBC_TUNABLES" not in rendered["env"]


def test_tf32_is_planned_for_where_it_applies_and_warned_of_where_it_does_not():
    def peak(options):
        return call("plan --json --precision fp32", options).json["peak_tflops"]

    assert [peak("--hardware a100-80gb --tf32"), peak("--hardware a100-80gb")] == [156, 19.5]
    assert peak("--hardware v100") == 15.7
    assert any("--tf32 has an effect only" in warning for warning in dry_run("--tf32")["warnings"])
