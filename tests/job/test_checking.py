"""Checking a job changes nothing, neither its arguments nor the process."""

import copy
import json
import os
from pathlib import Path

import huggingface_hub
import pytest

from launcher.job.settings import Settings, Source
from launcher.job.spec import Job
from launcher.preflight.check import check_job
from launcher.preflight.request import Purpose, Request
from launcher.store.run.folder import RunFolder
from tests.support.commands import call, dry_run, refusal


def test_a_job_cannot_be_given_an_option_that_does_not_exist():
    with pytest.raises(TypeError, match="no option mpp"):
        Job().changed(mpp=2)


def test_settings_are_left_as_they_were_by_all_that_derives_from_them():
    settings = Settings([Source("job.toml", "file", {"zero": 0, "mp": 2, "gpus": "many"})])
    before = copy.deepcopy(vars(settings))
    assert settings.with_source(Source("flags", "flags", {"mp": 4}))["mp"] == 4
    assert settings.with_defaults(nodes=3)["nodes"] == 3
    assert settings.without("mp")["mp"] == 1
    assert settings.with_zero_required()["zero"] == 1
    assert settings.with_fix({"mp": 1}).problems == []
    assert vars(settings) == before


def test_a_secret_is_in_the_launchers_environment_and_never_in_ours():
    before = dict(os.environ)
    with check_job(Request({"env": ["MY_TOKEN=s3cr3t-v4lue"]}), Purpose.DRY_RUN) as checked:
        assert checked.scheduler.environment["MY_TOKEN"] == "s3cr3t-v4lue"
        assert os.environ == before


@pytest.mark.parametrize("options", ["--init-from someone/gated", "--tokenizer someone/gated"])
def test_a_token_that_is_given_with_the_job_opens_the_hub(options, monkeypatch):
    tokens = []

    def refuse_download(repository, name):
        tokens.append(huggingface_hub.get_token())
        raise OSError("gated")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse_download)
    assert "gated" in refusal(options, "--env HF_TOKEN=hf_mine", command="run")
    assert tokens == ["hf_mine"]
    assert os.environ.get("HF_TOKEN") != "hf_mine"


@pytest.mark.parametrize(
    "edit", [{"heads": 0}, {"gpus": None}, {"mp": [2]}, {"inputs": {"data": [{}]}}, {"inputs": {"parent": 3}}]
)
def test_a_job_json_that_was_edited_into_nonsense_is_refused_by_name(edit):
    dry_run("--out run")
    saved = Path("run/job.json")
    saved.write_text(json.dumps(json.loads(saved.read_text()) | edit))
    assert "run/job.json" in refusal("run", command="status")


def test_an_empty_note_of_a_submission_stands_for_none():
    dry_run("--out run")
    RunFolder("run").submission_note("slurm").touch()
    RunFolder("run").update_status(state="running")
    assert call("status run --json").json.items() >= {"state": "interrupted"}.items()
    assert "slurm_job" not in call("status run --json").json
