import json
import os
from pathlib import Path

import pytest

from launcher.job.secrets import masked
from launcher.store.run_folder import RunFolder
from tests.support.commands import TINY, call, dry_run, real
from tests.support.runs import contents

SECRET = "s3cr3t-v4lue"
SCRIPT = "--script json.tool --"
STORED = [
    f"{SCRIPT} --hub_token {SECRET}",
    f"{SCRIPT} --api-key={SECRET}",
    f"{SCRIPT} --password '{SECRET} and more'",
    f"{SCRIPT} logger.wandb.api_key={SECRET}",
    f"""{SCRIPT} --kwargs '{{"token": "{SECRET}"}}'""",
    f"{SCRIPT} --data https://me:{SECRET}@example.org/data",
    f"{SCRIPT} --data 'https://example.org/data?sv=1&sig={SECRET}'",
    f"{SCRIPT} -H 'Authorization: Bearer {SECRET}'",
    f"{SCRIPT} --openai_key {SECRET} --hfToken {SECRET} --dbpassword {SECRET} --developer_token {SECRET}",
    f"{SCRIPT} --header 'authorization: token {SECRET}' db.password=a,{SECRET} --key {SECRET}",
    f"""{SCRIPT} --kwargs '{{"api_key" : "{SECRET}"}}'""",
    f"{SCRIPT} --repo https://{SECRET}{SECRET}@example.org --token {SECRET}",
    f"--setup 'wandb login {SECRET}'",
    f"--sbatch=--export=ALL,WANDB_API_KEY={SECRET}",
    f"--setup 'hf auth login --token {SECRET}'",
]


def shown_of_run():
    assert call("report run").code == 0
    return Path("report.html").read_text() + call("status run").out + call("status run --json").out


@pytest.mark.parametrize("options", STORED)
def test_a_secret_that_has_to_be_stored_gets_a_warning_and_is_in_no_report_or_status(options):
    assert "seems to be a secret" in " ".join(dry_run("--out run", options)["warnings"])
    RunFolder("run").update_status(state="failed", error=f"Rank 0 failed: '{SECRET} and more' was not accepted")
    shown = shown_of_run()
    assert "was not accepted" in shown
    assert SECRET not in shown


@pytest.mark.parametrize(
    "value", [f"Authorization=Bearer {SECRET}", f"Authorization: Basic {SECRET}", f"a=1,api_key={SECRET}"]
)
def test_a_variable_whose_value_gives_a_secret_away_is_not_stored_at_all(value):
    assert "H may be secret" in " ".join(dry_run("--out run --env", [f"H={value}"])["warnings"])
    assert not any(SECRET.encode() in content for content in contents("run").values())


def test_what_only_sounds_like_a_secret_is_shown():
    words = [
        "--max_new_tokens",
        "20000",
        "--tokenizer",
        "gpt2",
        "--eos_token",
        "</s>",
        "--key",
        "text",
        "hf_trainer.py",
    ]
    words += ["--use_auth_token", "true", "--hub_token", "$HF_TOKEN", "--passes=3", "task-specific-finetuning-run"]
    words += [
        "--pass",
        "2",
        "--forward-pass",
        "fused",
        "--image_token",
        "<image>",
        "--sig",
        "0.02",
        "MAX_TOKENS=100000",
    ]
    words += [
        "git+ssh://git@example.org/repo",
        "GOOGLE_APPLICATION_CREDENTIALS=/x.json",
        "--label_key",
        "category_name",
    ]
    assert masked(words) == words
    notes = ["NOTES=first pass: baseline", "EXTRA=--max_token 100000"]
    assert dry_run([f"--env={note}" for note in notes])["job"]["env"] == notes


def test_an_error_that_repeats_a_secret_is_stored_without_it():
    Path("train.py").write_text("import os, sys\nraise ValueError(f'bad {sys.argv[2]} or {os.environ[\"MY_KEY\"]}')")
    result = real(f"run --backend fsdp --out run --env MY_KEY=other-{SECRET} --script train.py -- --token {SECRET}")
    assert "bad *** or ***" in RunFolder("run").status_file.read_text()
    assert SECRET not in result.err


def test_one_variants_secret_reaches_no_other_and_is_in_no_name():
    telling = "--setup 'echo token: ${MY_TOKEN-unset}; exit 1'"
    variants = [f"--env MY_TOKEN={SECRET}", "--seed 2", f"--setup 'login --token {SECRET}; exit 1'"]
    result = call(
        "compare --json --out trial --backend fsdp", TINY, telling, [f"--variant={text}" for text in variants]
    )
    logs = [RunFolder(row["out"]).launcher_log.read_text() for row in result.json["variants"]]
    assert logs == [f"token: {SECRET}\n", "token: unset\n", "token: unset\n"]
    assert SECRET not in json.dumps(result.json) + Path("trial/comparison.json").read_text()
    assert "MY_TOKEN" not in os.environ
