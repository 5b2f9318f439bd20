import json
import os
import shutil
from pathlib import Path

import pytest

from launcher.job.secrets import masked
from launcher.store.run.folder import RunFolder
from tests.support.commands import TINY, call, dry_run, real
from tests.support.runs import contents
from tests.support.scripts import EXAMPLES, script

SECRET = "s3cr3t-v4lue"
SCRIPT = "--script json.tool --"
STORED = [
    f"{SCRIPT} --hub_token {SECRET}",
    f"{SCRIPT} --api-key={SECRET}",
    f"--setup 'docker login -u me -p {SECRET}'",
    f"--setup 'aws configure set aws_secret_access_key {SECRET}'",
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


def shared_files_with_secret(folder):
    return [path for path, held in contents(folder).items() if SECRET.encode() in held and path.stat().st_mode & 0o077]


@pytest.mark.parametrize("options", STORED)
def test_a_secret_that_has_to_be_stored_is_private_and_in_nothing_that_is_printed(options):
    assert SECRET not in "".join(call("run --dry-run", options)[1:]) + json.dumps(dry_run("--out run", options))
    assert SECRET in RunFolder("run").job_file.read_text()
    assert not shared_files_with_secret("run")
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


@pytest.mark.wide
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


def test_a_scripts_secret_reaches_it_and_nobody_else():
    job = script("""
        print(sys.argv)
        report(settings=dict(hub_token=sys.argv[2], login=sys.argv[2]), warning=sys.argv[2])
        report(step=1, loss=2.0)
        """)
    result = real("run --out run", job, "--backend deepspeed -- --hub_token", SECRET)
    assert SECRET in RunFolder("run").rank_log(0).read_text()
    shown = [result, *(call(command) for command in ("status run --json", "logs run", "logs run --raw", "list --json"))]
    assert [one for one in shown if one.code or SECRET in one.out + one.err] == []
    assert not shared_files_with_secret("run")


def test_no_secret_travels_with_a_checkpoint_and_a_branch_still_has_it(train):
    setup = f": login --token {SECRET}"
    train(TINY, "--backend fsdp -s 1 --out run --setup", [setup])
    assert not any(SECRET.encode() in held for held in contents("run/checkpoints").values())
    dry_run("--resume run/checkpoints/step-1 -s 2 --out branch")
    assert RunFolder("branch").read_job().job.setup == (setup,)
    shutil.copytree("run/checkpoints/step-1", "elsewhere/step-1")
    assert "held a secret" in " ".join(dry_run("--resume elsewhere/step-1 -s 2")["warnings"])


def test_a_job_file_with_a_secret_is_private():
    assert SECRET not in "".join(call("init --json", SCRIPT, "--hub_token", SECRET)[1:])
    assert SECRET in Path("job.toml").read_text()
    assert not shared_files_with_secret(".")


@pytest.mark.wide
def test_the_trainer_saves_no_token_among_its_arguments(train):
    job = f"--backend fsdp --zero 0 --script {EXAMPLES}/hf_trainer.py --script-args hf -s 2 --save-every 1 --out run"
    assert train.command(job, "-- --hub_token", SECRET).code == 0
    assert Path("run/model/checkpoint-1/training_args.bin").exists()
    assert not any(SECRET.encode() in held for held in contents("run/model").values())


def test_a_refused_url_is_shown_without_its_password():
    result = call(f"run --data s3://me:{SECRET}@bucket/x")
    assert (result.code, SECRET in result.err) == (2, False)
