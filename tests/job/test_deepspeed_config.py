import json
from pathlib import Path

import pytest

from launcher.compat.deepspeed import schema
from tests.support.commands import dry_run, refusal
from tests.support.deepspeed_parser import parse_with_deepspeed

TUNED = {
    "train_batch_size": 24,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.7,
    "fp16": {"enabled": True, "initial_scale_power": 9, "hysteresis": 3},
    "optimizer": {"type": "Adam", "params": {"lr": 2e-4, "betas": [0.8, 0.9]}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 7, "total_num_steps": 90}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 3e6, "round_robin_gradients": True},
}


def write(config):
    content = json.dumps(config, indent=2) if isinstance(config, dict) else config
    Path("ds.json").write_bytes(content if isinstance(content, bytes) else content.encode())


def rendered(config, options=""):
    write(config)
    result = dry_run("-d ds.json", options)
    parse_with_deepspeed(result)
    assert '"auto"' not in result["files"]["ds_config.json"]
    return json.loads(result["files"]["ds_config.json"]), result["job"], " ".join(result["warnings"])


def test_settings_tuning_keys_optimizer_and_scheduler_are_kept():
    config, job, _ = rendered(TUNED, "-g 2")
    assert [job[name] for name in ("batch", "accum", "precision", "zero", "clip")] == [4, 3, "fp16", 2, 0.7]
    assert config["optimizer"] == {
        "type": "Adam",
        "params": {"lr": 2e-4, "betas": [0.8, 0.9], "eps": 1e-8, "weight_decay": 0},
    }
    assert (
        config["scheduler"]["params"].items()
        >= {"warmup_num_steps": 7, "total_num_steps": 90, "warmup_max_lr": 2e-4}.items()
    )
    assert config["zero_optimization"].items() >= TUNED["zero_optimization"].items()
    assert config["fp16"].items() >= TUNED["fp16"].items()
    assert not config["bf16"]["enabled"]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("0.7,", "0.7"),
        lambda text: text.replace('"hysteresis": 3', '"hysteresis": 3,'),
        lambda text: "// tuned\n" + text.replace("0.7,", "0.7, # from a sweep\n/* don't touch */"),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(save):
    assert rendered(save(json.dumps(TUNED, indent=2)))[0] == rendered(TUNED)[0]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"zero_optimization": True}, {"zero": 1, "precision": "fp32"}),
        ({"zero_optimization": False}, {"zero": 0}),
        ({"zero_optimization": 2, "bfloat16": {"enabled": True}}, {"zero": 2, "precision": "bf16"}),
        ({"zero_optimization": {"stage": 2, "cpu_offload": True}}, {"offload": "optimizer"}),
        ({"zero_optimization": {"stage": 3, "cpu_offload": True, "cpu_offload_param": True}}, {"offload": "all"}),
        ({"zero_optimization": {"stage": 3, "prefetch_bucket_size": 5e6}}, {"zero": 3}),
        ({"optimizer": {"type": "adam", "params": {"max_grad_norm": 0.3}}}, {"clip": 0.3, "zero": 0}),
        ({"amp": {"enabled": False}, "fp16": {"enabled": "auto"}}, {"precision": "bf16"}),
    ],
)
def test_old_spellings_are_understood(config, expected):
    assert rendered(config)[1].items() >= expected.items()


def test_auto_is_resolved_as_hugging_face_does():
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    config, *_ = rendered(
        {
            **dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto"),
            "bf16": {"enabled": "auto"},
            "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "weight_decay"), "auto")},
            "scheduler": {"type": "WarmupLR", "params": dict.fromkeys(("warmup_min_lr", "warmup_num_steps"), "auto")},
            "zero_optimization": {"stage": 3, "sub_group_size": "auto", **dict.fromkeys(sizes, "auto")},
        },
        "-g 2 --accum 3 --lr 0.02 --warmup-steps 9",
    )
    assert [config["zero_optimization"][key] for key in sizes] == [16384, 14745, 1280]
    assert (config["train_batch_size"], config["bf16"]["enabled"]) == (24, True)
    assert config["scheduler"]["params"] == {"warmup_min_lr": 0, "warmup_num_steps": 9, "warmup_max_lr": 0.02}


def test_a_cosine_ratio_follows_the_rate_unless_a_flag_sets_the_floor():
    cosine = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "scheduler": {"type": "WarmupCosineLR", "params": {"cos_min_ratio": 0.2}},
    }
    config, job, _ = rendered(cosine, "--lr 0.002")
    assert (config["scheduler"]["params"]["cos_min_ratio"], job["min_lr"]) == (0.2, 0.0004)
    assert rendered(cosine, "--min-lr 0.005")[0]["scheduler"]["params"]["cos_min_ratio"] == 0.5


def test_a_flag_reaches_the_users_own_optimizer_or_says_that_it_does_not():
    config, *_ = rendered({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "--weight-decay 0.3")
    assert config["optimizer"]["params"]["weight_decay"] == 0.3
    assert "--betas will not reach" in rendered({"optimizer": {"type": "SGD"}}, "--betas 0.5,0.6")[2]
    assert rendered({"zero_optimization": 2}, "-o --zero_optimization")[1]["zero"] == 2


def test_offload_without_an_optimizer_gets_one_that_can_offload():
    config, *_ = rendered({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}})
    assert (config["optimizer"]["type"], config["zero_force_ds_cpu_optimizer"]) == ("AdamW", False)


def test_flags_override_the_config_and_say_so():
    config, _, warnings = rendered(TUNED, "--zero 1 --lr 0.5 --precision bf16")
    assert (config["zero_optimization"]["stage"], config["scheduler"]["params"]["warmup_max_lr"]) == (1, 0.5)
    assert all(f"{name} = " in warnings for name in ("zero", "lr", "precision"))
    assert "scheduler" not in rendered(TUNED, "--schedule cosine")[0]


def test_b_wins_only_where_it_exceeds_the_train_batch_size():
    _, job, warnings = rendered({"train_batch_size": 8, "gradient_accumulation_steps": 1}, "-g 2 -b 8")
    assert job["global_batch"] == 16
    assert "--batch wins" in warnings
    assert "ds.json" in refusal("-d ds.json -g 2 -b 2")


def test_an_unknown_key_gets_the_nearest_real_one():
    assert "did you mean gradient_clipping" in rendered({"gradient_cliping": 1.0})[2]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ('{\n "fp16": {\n  "enabled": true\n}\n', "more { than }"),
        ('{\n "train_batch_size": GLOBAL,\n}', "train_batch_size must be a whole number of 0 or more, not 'GLOBAL'"),
        ('{\n "optimizer": {"type": "Adam", "params": {"lr": "${LR}"}}}', "optimizer.params.lr"),
        ('{"gradient_clipping": 1, "gradient_clipping": 2}', "twice"),
        ({"zero_optimization": {"stage": 3, "stage3_max_live_params": 1}}, "did you mean stage3_max_live_parameters"),
        ({"zero_optimization": {"reduce_bucket_size": 14745.6}}, "whole number"),
        ({"zero_optimization": {"stage": 4}}, "from 0 to 3"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both enabled"),
        ({"fp16": True}, "must be an object"),
        ({"optimizer": {"type": "Adamm"}}, "did you mean Adam"),
        ({"optimizer": {"type": "AdamW", "params": {"weight_decy": 0.1}}}, "did you mean weight_decay"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_steps": 10}}}, "did you mean warmup_num_steps"),
        ({"amp": {"enabled": True}}, "removed"),
        ({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}, "--script"),
        ("", "no settings"),
        ("[1]", "no settings"),
        ('{"a":' * 100, "16 levels"),
        (" " * 300_000, "256 KiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_config_is_refused_with_its_fault(config, expected):
    write(config)
    assert expected in refusal("-d ds.json")


def test_a_missing_config_says_where_it_looked(tmp_path):
    assert str(tmp_path / "absent.json") in refusal("-d absent.json")


@pytest.mark.parametrize("backend", ["fsdp", "colossalai"])
def test_a_config_is_translated_with_a_list_of_what_is_lost(backend):
    write(TUNED)
    result = dry_run("-d ds.json -g 2 --backend", backend)
    assert result["job"].items() >= {"zero": 2, "precision": "fp16", "schedule": "linear", "decay_steps": 90}.items()
    assert '"initial_scale": 512' in result["files"][f"{backend}.json"]
    (lost,) = (warning for warning in result["warnings"] if "no counterpart" in warning)
    assert all(key in lost for key in ("reduce_bucket_size", "round_robin_gradients", "fp16.hysteresis"))
    assert "initial_scale_power" not in lost


def test_a_saved_job_outlives_its_config():
    config, *_ = rendered(TUNED, "--out first")
    Path("ds.json").unlink()
    assert json.loads(dry_run("--job first/job.json")["files"]["ds_config.json"]) == config


def test_our_list_of_keys_is_deepspeeds():
    from deepspeed.runtime import config, lr_schedules, precision_config
    from deepspeed.runtime.zero import offload_config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    def keys(model):
        return {key for name, field in model.model_fields.items() for key in (name, field.alias or name)}

    assert set(schema.ZERO) == keys(DeepSpeedZeroConfig)
    assert set(schema.ZERO["offload_param"]) == keys(offload_config.DeepSpeedZeroOffloadParamConfig)
    assert set(schema.ZERO["offload_optimizer"]) == keys(offload_config.DeepSpeedZeroOffloadOptimizerConfig)
    assert set(schema.BF16) == keys(precision_config.DeepSpeedBF16Config)
    assert set(schema.FP16) == keys(precision_config.DeepSpeedFP16Config)
    assert set(schema.REMOVED) == set(config._REMOVED_TOP_LEVEL_CONFIG_KEYS)
    assert set(schema.SCHEDULERS) == set(lr_schedules.VALID_LR_SCHEDULES)
    assert {name.lower() for name in schema.OPTIMIZERS} >= set(config.DEEPSPEED_OPTIMIZERS)
