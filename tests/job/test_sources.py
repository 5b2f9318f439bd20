import json
import math
from pathlib import Path

import pytest

from launcher.job.learning_rate import learning_rate
from launcher.job.spec import Job
from tests.support.commands import call, dry_run, refusal

CLEAN = 'gpus = 4\nglobal_batch = 32\nbackend = "fsdp"\n'


def job_from(content, *options):
    Path("job.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return {**dry_run("--job job.toml", *options)["job"], "out": None, "port": None}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("global_batch", "global-batch"),
        CLEAN.replace("32", '"32"'),
        '{"gpus": 4, "global_batch": 32, "backend": "fsdp"}',
    ],
)
def test_a_job_file_reads_the_same_however_it_was_saved(content):
    assert job_from(content) == job_from(CLEAN)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("global_bach = 8", "did you mean global_batch"),
        ("gpus = true", "whole number"),
        ("backend = fsdp", "line 1"),
        ("mp = 1\ntp = 1", "twice"),
        ('{"gpus": 1, "gpus": 2}', "twice"),
        ('{"format": 2}', "Upgrade"),
        ("lr = \"__import__('os').mkdir('executed')\"", "a number above 0"),
        ("x = " + "[" * 5000, "16 levels"),
        ("a" + ".a" * 50000 + " = 1", "16 levels"),
        ("steps = " + "9" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_job_file_is_refused_with_its_cause(content, expected):
    Path("job.toml").write_text(content)
    assert expected in refusal("--job job.toml")
    assert not Path("executed").exists()


def test_files_that_cannot_be_read_are_refused(tmp_path):
    assert str(tmp_path / "absent.toml") in refusal("--job absent.toml")
    assert "64 MiB" in refusal("--job /dev/zero")
    assert "did you mean gpt3-175b" in refusal("--preset gpt3-175")


def test_later_sources_win_and_overriding_a_file_is_said():
    Path("job.toml").write_text("layers = 3\nlr = 0.01\nwarmup_steps = 7\n")
    result = dry_run("--preset gpt2 --preset gpt3-350m --job job.toml --lr 0.02")
    assert [result["job"][name] for name in ("hidden", "layers", "lr", "warmup_steps")] == [1024, 3, 0.02, 7]
    assert [warning for warning in result["warnings"] if "overrides" in warning] == [
        "lr = 0.02 from the command line overrides 0.01 from job.toml."
    ]


def test_a_saved_job_keeps_its_global_batch_and_derives_the_rest_again():
    first = dry_run("-g 2 --accum 4 --out first -p 29777")["job"]
    second = dry_run("--job first/job.json -g 16 -s 200 -q 64")["job"]
    assert (second["global_batch"], second["batch"], second["accum"]) == (first["global_batch"], 2, 1)
    assert (second["decay_steps"], second["max_positions"]) == (200, 64)
    assert second["out"] != first["out"]
    assert second["port"] != first["port"]


def test_an_edit_to_a_derived_value_in_a_saved_job_counts():
    dry_run("--out first")
    saved = json.loads(Path("first/job.json").read_text())
    Path("edited.json").write_text(json.dumps(saved | {"zero": 3, "accum": 5}))
    job = dry_run("--job edited.json")["job"]
    assert (job["zero"], job["accum"], job["global_batch"]) == (3, 5, 20)


def test_the_gpt_presets_have_the_published_parameter_counts():
    counts = {preset["name"]: preset["parameters"] for preset in call("presets --json").json["presets"]}
    counts = {name: count for name, count in counts.items() if "gpt" in name}
    del counts["ds-gpt2-test"]
    assert counts == {
        "gpt2": 124_439_808,
        "gpt2-medium": 354_823_168,
        "gpt2-large": 774_030_080,
        "gpt2-xl": 1_557_611_200,
        "gpt3-125m": 125_226_240,
        "gpt3-350m": 355_871_744,
        "gpt3-760m": 760_300_032,
        "gpt3-1.3b": 1_315_723_264,
        "gpt3-2.7b": 2_651_553_280,
        "gpt3-6.7b": 6_658_404_352,
        "gpt3-13b": 12_853_386_240,
        "gpt3-175b": 174_604_259_328,
    }
    assert all(dry_run("--preset", name)["job"]["parameters"] == count for name, count in counts.items())
    assert "global_batch = 1536" in call("presets gpt3-175b").out


def test_the_schedule_warms_up_decays_and_stays_down():
    job = Job(lr=1.0, min_lr=0.1, warmup_steps=4, decay_steps=12)
    rates = [learning_rate(job, step) for step in (1, 4, 6, 8, 12, 99)]
    assert rates == pytest.approx([0.25, 1.0, 0.1 + 0.45 * (1 + math.sqrt(0.5)), 0.55, 0.1, 0.1])
    assert learning_rate(Job(lr=1.0, min_lr=0.0, warmup_steps=0, decay_steps=4, schedule="linear"), 1) == 0.75
    assert learning_rate(Job(lr=1.0, warmup_steps=2, schedule="constant"), 40) == 1.0
