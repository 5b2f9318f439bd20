import json
import os
from pathlib import Path

import pytest
import torch

from launcher.backends import BACKEND_NAMES, backend_of
from launcher.job.spec import Job
from launcher.store.checkpoints.reader import Checkpoint
from launcher.worker.optim.adam import decay_groups
from tests.support.commands import TINY
from tests.support.faults import fault
from tests.support.training import PARITY, job_of, losses

EACH_BACKEND = pytest.mark.parametrize("backend", BACKEND_NAMES)
FIXES = "from launcher.worker.engines import deepspeed_fixes as fixes\n"
# Each is a job, and code that takes one safeguard away from it.
# ColossalAI's smallest bucket holds all of a test's model, so none would leave during the backward pass.
SMALL_BUCKETS = fault(
    "from launcher.worker.engines import colossalai_fixes as fixes\n"
    "ahead_of(fixes, 'reduce_vectors_last', lambda wrapper: replace(wrapper, '_reduce_bucket_size', 20_000))"
)
BREAKAGES = {
    "a tensor-parallel gradient is not summed": (
        "--backend fsdp -g 2 -m 2",
        "from launcher.worker.model.tensor_parallel import TensorParallel as T\n"
        "T.summing_gradients = lambda self, x: x",
    ),
    "a pipeline's tied gradient is not summed": (
        "--backend fsdp -g 2 --pp 2",
        "from launcher.worker.engines.fsdp import *\nFsdpPipeline._gradients = Fsdp._gradients",
    ),
    "the vocabulary's padding joins the loss": (
        "--backend fsdp -g 2 -m 2 --precision fp32",
        # Only instances have the attribute.
        "from launcher.worker.model.tensor_parallel import TensorParallel as T\n"
        "setattr(T, 'real_rows', property(lambda s: s.rows, lambda s, v: 0))",
    ),
    "DeepSpeed's hidden first step is kept": (
        "--zero 0 --precision bf16",
        FIXES + "fixes.forget_hidden_step = lambda optimizer: None",
    ),
    "DeepSpeed unscales an fp16 loss that nobody scaled": (
        "--zero 0 --precision fp16",
        FIXES + "fixes.scale_loss = lambda loss, scale: loss",
    ),
    "DeepSpeed clips a pipeline at stage 0 itself": (
        "--zero 0 --precision fp32 -g 2 --pp 2",
        FIXES + "fixes.runs_without_zero = lambda job: False\n"
        "import deepspeed\ndeepspeed.DeepSpeedEngine.get_global_grad_norm = lambda self: 1.0",
    ),
    "DeepSpeed misses tied fp32 gradients": (
        "--precision fp16 -g 2 --pp 2",
        FIXES + "fixes.reduce_tied_wide_gradients = lambda engine: None",
    ),
    "ColossalAI's DDP hands back gradients that ZeRO has counted": (
        "--backend colossalai -g 2 -m 2 --zero 2 --accum 8",
        SMALL_BUCKETS + "replace(fixes, 'silence_needless_ddp', id)",
    ),
    "Gemini's optimizer forgets to clip": (
        "--backend colossalai --zero 3",
        "from launcher.worker.engines.colossalai_fixes import _GeminiAdamW as A\n"
        "step = A.step\nA.step = lambda self, div_scale: step(self)",
    ),
}


@pytest.mark.wide
@pytest.mark.thinned("full", keep_every=3)
@pytest.mark.parametrize("name", BREAKAGES)
def test_the_comparison_notices_in_the_loss_when(train, name):
    options, breakage = BREAKAGES[name]
    whole, limit = train.differences(options)
    assert whole.loss <= limit.loss
    assert whole.grad_norm <= limit.grad_norm
    assert train.differences(options, before=breakage)[0].loss > limit.loss


@pytest.mark.full
@pytest.mark.parametrize("layout", ["-g 2 -m 2 --accum 8", "-g 2"])
def test_colossalai_follows_the_reference_when_buckets_leave_during_the_backward_pass(train, layout):
    found, limit = train.differences(f"--backend colossalai --zero 2 {layout}", before=SMALL_BUCKETS)
    assert found.loss <= limit.loss
    assert found.grad_norm <= limit.grad_norm


@pytest.mark.parametrize(
    ("options", "breakage"),
    [
        ("--zero 3", "from launcher.worker.engines import colossalai_cpu as c\nc._add_device_tier = lambda: None"),
        (
            "--zero 3 --placement auto",
            "from launcher.worker.engines import colossalai_cpu as c\nc._measure_host_memory = lambda: None",
        ),
        ("--zero 2", "from launcher.worker.engines import colossalai_cpu as c\nc.set_accelerator = lambda a: None"),
    ],
    ids=["tiers", "memory", "accelerator"],
)
def test_colossalai_needs_each_cpu_adaptation(train, options, breakage):
    assert train.attempt(TINY, "-s 2 --backend colossalai", options)[1] == [0]
    assert train.attempt(TINY, "-s 2 --backend colossalai", options, before=breakage)[1] == [1]


@pytest.mark.wide
@pytest.mark.parametrize("backend", ["deepspeed", "fsdp"])
@pytest.mark.parametrize("zero", range(4))
def test_ranks_hold_the_shards_that_the_stage_promises(train, backend, zero):
    folder = train("-l 2 -h 64 -e 4 -q 16 -s 1 --eval-steps 0 --no-save -g 4 -m 2 --backend", backend, "--zero", zero)
    whole = job_of(folder).model_spec.parameters
    for rank in folder.read_status()["ranks"]:
        is_sharded = zero == 3 or (zero and backend == "fsdp")
        assert rank["parameters_held"] == pytest.approx(whole / (4 if is_sharded else 2), rel=0.05)
        assert rank["optimizer_state_bytes"] == pytest.approx(8 * whole / (4 if zero else 2), rel=0.05)


def test_hsdp_shards_within_a_group_and_replicates_across_groups(train):
    folder = train(TINY, "-s 1 -g 4 --shard-size 2 --zero 3 --backend fsdp")
    assert {rank["parameters_held"] for rank in folder.read_status()["ranks"]} == {
        job_of(folder).model_spec.parameters // 2
    }


@EACH_BACKEND
def test_8_bit_state_is_really_8_bit(train, backend):
    folder = train(
        "-l 1 -h 256 -q 16 -s 1 --eval-steps 0 --no-save -g 2 --zero 2 --optimizer adamw8bit --backend", backend
    )
    held = sum(rank["optimizer_state_bytes"] for rank in folder.read_status()["ranks"])
    assert held == pytest.approx(2 * job_of(folder).model_spec.parameters, rel=0.1)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_zero_3_builds_the_model_already_sharded_and_in_its_dtype(train, precision):
    spy = """
import deepspeed
initialize = deepspeed.initialize
def spy(model, **settings):
    shards = [p.ds_tensor for p in model.parameters()]
    whole = sum(p.numel() for p in model.parameters())
    print("BUILT", {str(s.dtype) for s in shards}, sum(s.numel() for s in shards), whole)
    return initialize(model=model, **settings)
deepspeed.initialize = spy
"""
    folder = train(TINY, "-s 1 -g 2 --zero 3 --precision", precision, before=spy)
    dtype = {"bf16": "torch.bfloat16", "fp16": "torch.float16"}[precision]
    assert f"BUILT {{'{dtype}'}} {job_of(folder).model_spec.parameters // 2} 0" in folder.rank_log(1).read_text()


@pytest.mark.parametrize(
    "options", ["--precision fp16", "--precision fp16 --zero 0", "--grad-dtype bf16", "--precision bf16"]
)
def test_stages_of_different_sizes_in_8_bits_do_not_hang(train, options):
    small_groups = "import launcher.worker.optim.adam as adam\nadam._LARGEST_8BIT_SHARE = 20_000"
    found, limit = train.differences(f"-g 2 --pp 2 --optimizer adamw8bit {options}", before=small_groups)
    assert found.loss <= limit.loss
    assert found.grad_norm <= limit.grad_norm


def test_a_large_model_gets_several_8_bit_groups(train):
    small_groups = "import launcher.worker.optim.adam as adam\nadam._LARGEST_8BIT_SHARE = 20_000"
    found, limit = train.differences("-g 2 --zero 2 --optimizer adamw8bit", before=small_groups)
    assert found.loss <= limit.loss
    named = {f"blocks.{layer}.up.weight": torch.empty(2**26, device="meta") for layer in range(8)}
    assert [len(group["params"]) for group in decay_groups(Job(layers=8, optimizer="adamw8bit"), named)] == [
        2,
        2,
        2,
        2,
        0,
    ]


def test_a_vocabulary_so_small_that_a_rank_holds_only_padding(train):
    found, limit = train.differences("-g 4 -m 4 --precision fp32", base=f"{TINY} -s 3 --data synthetic --vocab 11")
    assert found.loss <= limit.loss


def test_validation_does_not_depend_on_the_layout_or_disturb_training(train):
    base = f"{PARITY} --precision fp32 --dropout 0 -s 4"
    plain = train(base, "--eval-steps 0")
    layouts = [
        "-g 2 --zero 3",
        "--backend fsdp -g 2 --pp 2 --interleave 2",
        "--backend colossalai -g 2 --pp 2",
        "-g 2 --pp 2",
    ]
    runs = [train(base, "--eval-every 2 --log-every 3", layout) for layout in layouts]
    curves = [{r["step"]: r["val_loss"] for r in run.read_metrics() if "val_loss" in r} for run in runs]
    assert list(curves[0]) == [2, 4]
    assert all(curve == pytest.approx(curves[0], abs=1e-5) for curve in curves)
    assert all(losses(run) == pytest.approx(losses(plain), abs=1e-5) for run in runs)


@pytest.mark.full
def test_dropout_masks_depend_on_the_seed_and_place_and_not_on_backend_pipeline_or_recompute(train):
    base = f"{PARITY} --precision fp32 -s 4 -m 2 --dropout 0.3"
    first = train(base, "-g 2 --save-every 2")
    others = [
        "-g 2 -c 2 --zero 3",
        "-g 4 --pp 2 --interleave 2 --backend fsdp --recompute selective",
        "-g 4 --pp 2 --backend colossalai -c 1",
    ]
    for options in others:
        assert losses(train(base, options)) == pytest.approx(losses(first), abs=1e-5)
    assert losses(train("--resume", first.path / "checkpoints/step-2", "--out resumed")) == losses(first)
    assert losses(first) != pytest.approx(losses(train(base, "-g 2 --dropout 0")), abs=1e-3)


@pytest.mark.parametrize("options", ["", "--sequence-parallel"])
def test_under_dropout_tensor_ranks_keep_their_copies_equal_and_mask_their_shares_differently(train, options):
    spy = """
import torch, launcher.worker.model.dropout as d, launcher.worker.trainer as t
seed, run = d._seed_generator, t.Trainer.run
def spy(device, base, *site):
    seed(device, base, *site)
    print("SEED", site[0] if site else "embedding", torch.initial_seed())
def run_and_show(self):
    run(self)
    print("COPY", self.engine.masters["blocks.0.norm1.weight"].tolist(), flush=True)
d._seed_generator, t.Trainer.run = spy, run_and_show
"""
    folder = train(TINY, "-s 2 -g 2 -m 2 --dropout 0.3 --backend fsdp", options, before=spy)
    logs = [folder.rank_log(rank).read_text().splitlines() for rank in range(2)]
    first, second = ([line for line in log if line.startswith(("SEED", "COPY"))] for log in logs)
    differing = {a.split()[1] for a, b in zip(first, second, strict=True) if a != b}
    assert differing == ({"0", "1", "2"} if options else {"0"})


@pytest.mark.wide
@pytest.mark.parametrize(
    "options",
    ["--zero 0", "--zero 2", "--backend fsdp", "--backend colossalai", "--backend colossalai --zero 3 --accum 2"],
)
def test_fp16_skips_steps_that_overflow_and_resumes_with_its_loss_scale(train, options):
    Path("ds.json").write_text('{"fp16": {"enabled": true, "initial_scale_power": 20, "loss_scale_window": 3}}')
    whole = train(TINY, "-s 12 -g 2 --save-every 7 -d ds.json --zero 1", options)
    skipped = [record["grad_norm"] is None for record in whole.read_metrics()]
    assert skipped[0]
    assert not all(skipped[:7])
    manifest = Checkpoint(whole.path / "checkpoints/step-7").manifest
    assert manifest["optimizer_steps"] == skipped[:7].count(False)
    assert manifest["loss_scale"]["scale"] < 2**20
    assert losses(train("--resume", whole.path / "checkpoints/step-7", "--out resumed")) == losses(whole)


def test_a_loss_that_stays_non_finite_fails_the_run_and_is_never_saved(train):
    folder, codes = train.attempt(TINY, "--lr 1e30 --precision fp32 --backend fsdp --save-every 1 --keep 1")
    assert codes == [1]
    assert "Lower --lr" in folder.rank_log(0).read_text()
    assert losses(folder)[-3:] == [None] * 3
    assert os.listdir(folder.path / "checkpoints") == [f"step-{len(losses(folder)) - 3}"]


@EACH_BACKEND
def test_editing_the_rendered_file_changes_the_run(train, backend):
    def edit(folder):
        path = folder.path / backend_of(folder.read_job().job).config_name
        config = json.loads(path.read_text())
        config["optimizer"]["params"]["lr"], config["gradient_clipping"] = 0.01, 0.2
        path.write_text(json.dumps(config))

    base = f"{TINY} -s 4 --precision fp32 --backend {backend}"
    assert losses(train(base, edit=edit)) == pytest.approx(losses(train(base, "--lr 0.01 --clip 0.2")), abs=1e-6)
