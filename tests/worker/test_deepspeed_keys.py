"""The built-in trainer under a user's DeepSpeed config. Each key either leaves the loss right, or is refused."""

import json
import math
from pathlib import Path

import pytest

from launcher.compat.deepspeed import schema
from launcher.job.parity import allowed, largest_differences
from launcher.problems import Refusal
from tests.support.commands import TINY, dry_run, refusal
from tests.support.deepspeed_parser import config_with
from tests.support.training import PARITY, job_of, losses

JOB = f"{PARITY} -l 2 -s 4 --betas 0.9,0.95 --weight-decay 0.1"
ZERO = "zero_optimization"


def write(keys):
    Path("ds.json").write_text(json.dumps(config_with(keys)))


def assert_trains_rightly(train, options):
    whole = train(JOB, "-d ds.json --save-every 2", options)
    found, limit = largest_differences(whole.read_metrics(), train.reference(JOB)), allowed(job_of(whole))
    assert found.loss <= limit.loss
    assert found.grad_norm <= limit.grad_norm
    # Elsewhere, so that weights which were saved under the wrong names show.
    resumed = train("--resume", whole.path / "checkpoints/step-2", "--backend fsdp --out resumed")
    assert losses(resumed) == pytest.approx(losses(whole), abs=limit.loss)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({f"{ZERO}.zero_hpz_partition_size": 2}, "-g 2 --zero 3 --precision bf16"),
        ({f"{ZERO}.round_robin_gradients": True}, "-g 2 --zero 2 --precision fp32"),
        ({f"{ZERO}.round_robin_gradients": True, f"{ZERO}.parameter_alignment": True}, "-g 4 -m 2 --zero 1"),
        ({"bf16.immediate_grad_update": True}, "-g 2 --zero 1 --precision bf16 --grad-dtype fp32"),
    ],
    ids=str,
)
def test_a_key_that_moves_the_weights_about(train, keys, options):
    write(keys)
    assert_trains_rightly(train, options)


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({f"{ZERO}.zero_hpz_partition_size": 2}, "-g 4 -m 2 --zero 3"),
        ({f"{ZERO}.zero_quantized_weights": True}, "-g 2 --zero 3"),
        ({f"{ZERO}.stage3_module_granularity_threshold": 10**6}, "--zero 3"),
        ({f"{ZERO}.zenflow": {}}, "--zero 2"),
        ({"gradient_allreduce_op": "sum"}, "-g 2"),
        ({"torch_autocast.enabled": True, "torch_autocast.dtype": "fp16"}, ""),
        ({"pipeline.activation_checkpoint_interval": 1}, "-g 2 --pp 2"),
        ({"pipeline.pipe_partitioned": True}, "-g 4 --pp 2 -m 2"),
        ({"sequence_parallel_size": 2, "data_parallel_size": 1}, "-g 2"),
        ({"quantization.subchannel.enabled": True}, ""),
    ],
    ids=str,
)
def test_a_key_that_would_train_wrongly_is_left_to_a_script(keys, options):
    write(keys)
    assert "--script" in refusal("-d ds.json", options)
    assert dry_run("-d ds.json --script json.tool", options)["job"]["deepspeed_keys"]


@pytest.mark.parametrize("options", ["", "-g 2 -m 2", "-g 2 -m 2 --sequence-parallel", "--arch llama --experts 4"])
def test_autocast_with_fp32_weights_trains_as_bf16_does(train, options):
    write({"torch_autocast.enabled": True, "torch_autocast.dtype": "bf16"})
    cast = train(JOB, "-d ds.json --precision fp32 --no-save", options)
    plain = train(JOB, "--precision bf16 --no-save", options)
    assert losses(cast) == pytest.approx(losses(plain), abs=allowed(job_of(plain)).loss)


def test_an_edit_by_hand_may_change_the_kind_of_optimizer(train):
    def edit(folder):
        path = folder.path / "ds_config.json"
        config = json.loads(path.read_text())
        config["data_types"]["grad_accum_dtype"] = config["communication_data_type"] = "bf16"
        path.write_text(json.dumps(config))

    edited = train(JOB, "-g 2 --zero 1 --precision bf16 --grad-dtype fp32", edit=edit)
    assert losses(edited) == pytest.approx(losses(train(JOB, "-g 2 --zero 1 --grad-dtype bf16")), abs=1e-6)


def test_a_section_without_effect_is_named():
    write({"compile.deepcompile": True})
    assert "compile in" in " ".join(dry_run("-d ds.json")["warnings"])


def switches(section, path=""):
    for key, kind in section.items():
        if kind is bool and key != "enabled" and "cpu_offload" not in key:
            yield from ({f"{path}{key}": value} for value in (True, False))


def sizes():
    names = [key for key, kind in schema.ZERO.items() if kind is int and key != "stage" and "stage3_" not in key]
    return [{f"{ZERO}.{name}": size} for name in names for size in (2, 10**6)]


# Every switch and size that DeepSpeed has is here by itself, so that one which a new version adds is tried too.
EVERY_KEY = [
    *switches(schema.TOP_LEVEL),
    *switches(schema.ZERO, f"{ZERO}."),
    *switches(schema.BF16, "bf16."),
    *sizes(),
    *({f"{key}.enabled": True} for key in ("hybrid_engine", "flops_profiler", "comms_logger", "expert_parallel")),
    {"gradient_predivide_factor": 2, "prescale_gradients": True, f"{ZERO}.reduce_scatter": False},
    {"communication_data_type": "fp32"},
    {"torch_autocast.enabled": True, "torch_autocast.dtype": "bf16"},
    {"data_types.keep_in_fp32_modules": ["norm"]},
]


@pytest.mark.full
@pytest.mark.parametrize("stage", ["--zero 1 --grad-dtype fp32", "--zero 2", "--zero 3"])
@pytest.mark.parametrize("keys", EVERY_KEY, ids=str)
def test_every_key_trains_rightly_or_is_refused(train, keys, stage):
    write(keys)
    try:
        assert_trains_rightly(train, f"-g 2 --precision bf16 {stage}")
    except Refusal as refused:
        assert "ds.json" in str(refused)


def test_a_users_scheduler_drives_the_rate_also_after_a_resume(train):
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 8}}
    write({"scheduler": scheduler, ZERO: {"stage": 2, "cpu_offload": True}})
    whole = train(TINY, "-s 8 --save-every 4 -d ds.json")
    assert [r["lr"] for r in whole.read_metrics()][2:] == pytest.approx([0.01 * math.log(n, 8) for n in range(2, 8)])
    assert losses(train("--resume", whole.path / "checkpoints/step-4", "--out resumed")) == losses(whole)


def test_a_users_other_optimizer_is_the_one_that_runs(train):
    write({"optimizer": {"type": "SGD", "params": {"lr": 0.5}}, ZERO: 1})
    folder = train(TINY, "-s 10 -g 2 -d ds.json")
    assert losses(folder)[-1] < losses(folder)[0] - 0.5
    assert folder.read_status()["ranks"][0]["optimizer_state_bytes"] == 0


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.01},
    "Adagrad": {},
    "Adam": {"adam_w_mode": False, "amsgrad": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    **{name: {} for name in ("Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")},
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in ("SGD", "Adagrad") else pytest.mark.full) for name in OPTIMIZERS]
)
def test_another_optimizers_state_is_saved_and_continues_on_any_layout(train, name):
    write({"optimizer": {"type": name, "params": {"lr": 0.01, **OPTIMIZERS[name]}}})
    whole = train(TINY, "-s 6 --save-every 3 -g 2 --zero 2 --precision fp32 -d ds.json")
    halfway = whole.path / "checkpoints/step-3"
    assert losses(train("--resume", halfway, "--out same")) == losses(whole)
    assert losses(train("--resume", halfway, "-g 1 --zero 3 --out other")) == pytest.approx(losses(whole), abs=1e-3)
    assert "starts afresh" in " ".join(dry_run("--resume", halfway, "--backend fsdp")["warnings"])


def test_deepspeeds_hidden_first_step_leaves_no_momentum_behind(train):
    write({"optimizer": {"type": "SGD", "params": {"lr": 0.05, **OPTIMIZERS["SGD"]}}})
    with_zero, without = (losses(train(TINY, "-s 4 --precision bf16 -d ds.json --zero", zero)) for zero in (2, 0))
    assert without == pytest.approx(with_zero, abs=1e-3)


def test_only_an_optimizer_whose_state_cannot_be_kept_is_warned_of_and_at_the_first_launch():
    for name, is_warned in (("Adafactor", True), ("SGD", False)):
        write({"optimizer": {"type": name}})
        assert ("resuming resets it" in " ".join(dry_run("-d ds.json")["warnings"])) == is_warned
