import os
from pathlib import Path
from xml.etree import ElementTree

import pytest

from launcher.backends import BACKEND_NAMES
from launcher.job.settings import Settings, Source
from launcher.job.spec import Job
from launcher.rules.resolve import resolve
from launcher.smoke.miniature import miniature_settings
from launcher.smoke.verdicts import judge
from tests.support.commands import call, dry_run, real, refusal
from tests.support.matrix import pair_cases

PRODUCTION = "--preset gpt3-175b --mp 8 --pp 8 --gpus 8 --nodes 128 --zero 1"


def junit():
    cases = ElementTree.parse("reports/smoke.xml").iter("testcase")
    return {case.get("name"): case.find("failure") is None for case in cases}


def test_a_job_passes_in_miniature_and_leaves_only_its_report():
    result = real("smoke --json --junit reports/smoke.xml --preset gpt3-13b --backend fsdp --zero 3 --gpus 8 --nodes 4")
    assert result.code == 0, result.err
    assert result.json["miniature"].items() >= {"dp": 2, "zero": 3, "precision": "bf16"}.items()
    assert "layers 40 -> 2" in result.json["shrunk"]
    assert "the network between nodes" in result.json["untested"]
    assert list(junit().values()) == [True] * 5
    assert os.listdir("runs") == []


# The README's commands run this one on DeepSpeed in `make test-wide`.
@pytest.mark.full
@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_the_175b_job_passes_in_miniature(backend):
    result = real("smoke --json --junit reports/smoke.xml", PRODUCTION, "--backend", backend, timeout=900)
    assert result.code == 0, result.err
    assert (
        result.json["miniature"].items()
        >= {"mp": 2, "pp": 2, "dp": 2, "zero": 1, "precision": "bf16", "backend": backend}.items()
    )
    assert "layers 96 -> 2" in result.json["shrunk"]
    assert "the network between nodes" in result.json["untested"]
    assert list(junit().values()) == [True] * 5
    assert os.listdir("runs") == []


@pytest.mark.wide
def test_the_miniature_of_a_llama_shares_key_heads_as_the_job_does(train):
    result = train.call("smoke --json --preset llama3.1-405b -g 8 -n 128 -m 16 --backend fsdp --zero 3 -b 1")
    assert result.code == 0, result.err
    kept = {"arch": "llama", "mp": 2, "kv_heads": 1, "rope_scaling": "llama3:8", "tie_embeddings": False}
    assert result.json["miniature"].items() >= kept.items()


def test_a_job_that_diverges_fails_and_keeps_its_evidence(train):
    result = train.call("smoke --lr 1e9 --backend fsdp --junit reports/smoke.xml")
    assert result.code == 1
    assert "--lr" in result.out
    assert not all(junit().values())
    assert list(Path("runs").glob("*/metrics.jsonl"))


def test_a_refused_job_is_a_failure_in_the_report():
    assert call("smoke --junit reports/smoke.xml", PRODUCTION, "--mp 7").code == 2
    assert list(junit().values()) == [False]


def test_a_curve_that_strays_from_the_reference_fails():
    reference = [{"loss": 5.0, "grad_norm": 1.0}, {"loss": 4.0, "grad_norm": 1.0}]
    run = [{"loss": 5.0, "grad_norm": 1.0}, {"loss": 4.001, "grad_norm": None}]
    assert [verdict.passed for verdict in judge(Job(precision="fp32"), run, reference)] == [True, False, False]


def test_every_kind_of_job_has_a_legal_miniature_of_its_own_kind():
    for options in pair_cases():
        job = Job.from_json(dry_run(options, "-n 4 -l 9 --accum 4 --data synthetic")["job"])
        small, problems, *_ = resolve(Settings([Source("smoke", "flags", miniature_settings(job, 0))]))
        assert problems == []
        assert all((getattr(job, name) > 1) == (getattr(small, name) > 1) for name in ("mp", "pp", "dp", "interleave"))
        assert (job.shard_size < job.dp) == (small.shard_size < small.dp)
        assert all(
            getattr(job, name) == getattr(small, name)
            for name in ("backend", "zero", "precision", "offload", "optimizer")
        )


def test_a_script_is_never_passed_without_having_run():
    Path("train.py").write_text("import no_such_module\n")
    result = call("smoke --backend fsdp --script train.py --junit reports/smoke.xml")
    assert result.code == 1
    assert "No module named 'no_such_module'" in result.out
    assert list(junit().values()) == [True, False]


@pytest.mark.parametrize(
    "content", ["gpus = 8", '<?xml version="1.0"?><testsuites><testsuite name="pytest"/></testsuites>']
)
def test_junit_replaces_only_a_smoke_tests_own_file(content):
    Path("theirs").write_text(content)
    assert "only an earlier smoke test's" in refusal("--mp 3 --junit theirs", command="smoke")
    assert Path("theirs").read_text() == content
    Path("ours.xml").touch()
    for mistake in ("--mp 3", "--mp 5"):
        refusal(mistake, "--junit ours.xml", command="smoke")
        assert mistake in Path("ours.xml").read_text()
