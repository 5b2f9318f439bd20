"""What a job asks Slurm for, and how it fares under what sites and users' shells really have."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from launcher.job.spec import Job
from launcher.schedulers.base.node_request import NodeRequest
from launcher.schedulers.slurm.request import with_acceptable_request
from launcher.schedulers.slurm.scheduler import Sbatch
from launcher.store.run.folder import RunFolder
from tests.support.commands import (
    GPTLAUNCH,
    TINY,
    call,
    dry_run,
    impatient,
    refusal,
    slowed,
    started,
    wait_until,
    words,
)
from tests.support.scripts import script
from tests.support.training import losses

RUN = RunFolder("run")
JOB = f"{TINY} --device cpu --backend fsdp -s 12"
SHOWS_ENVIRONMENT = "json.dump(dict(os.environ), open('seen', 'w'))"
full = pytest.mark.full


def sbatch_lines(*options):
    return re.findall(r"(?m)^#SBATCH (.*)", dry_run("--launcher slurm", *options)["files"]["job.sbatch"])


def test_the_request_follows_the_plan():
    planned = dry_run("--preset gpt3-13b -g 8 --zero 3 --offload all --partition p")["job"]
    assert planned["cpus"] == 64
    training, checkpoint_copy = 247, 128
    assert training + checkpoint_copy < int(planned["memory"].removesuffix("G")) < 2 * training + checkpoint_copy
    unsaved = dry_run("--preset gpt3-13b -g 8 --zero 3 --offload all --no-save --partition p")["job"]
    assert training < int(unsaved["memory"].removesuffix("G")) < 2 * training
    assert {"--cpus-per-task=64", f"--mem={planned['memory']}"} <= set(
        sbatch_lines("--preset gpt3-13b -g 8 --zero 3 --offload all")
    )
    on_two = sbatch_lines("-g 8 -n 2")
    assert "--exclusive" in on_two
    assert any(line.startswith("--mem=") for line in on_two)


@pytest.mark.parametrize(
    ("options", "there", "gone"),
    [
        ("--cpus 12 --memory 1.5T", "--mem=1536G", "--exclusive"),
        ("--memory all", "--mem=0", "--mem=all"),
        ("--sbatch=--mem-per-cpu=4G", "--mem-per-cpu=4G", "--mem="),
        ("--sbatch='-c 6'", "-c 6", "--cpus-per-task"),
        ("--sbatch='--gres gpu:8'", "--gres gpu:8", "--gpus-per-node"),
        ("--sbatch='-G h100:8'", "-G h100:8", "--gpus-per-node"),
        ("--sbatch=--gres=nvme:1", "--gpus-per-node=8", "--exclusive"),
        ("--sbatch=--ntasks-per-node=1", "--ntasks-per-node=1", "--exclusive"),
    ],
)
def test_users_lines_take_the_place_of_ours_in_every_spelling(options, there, gone):
    lines = sbatch_lines("-g 8", options)
    assert there in lines
    assert not any(line.startswith(gone) for line in lines)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--sbatch=--gres=gpu:4", "which is 4 for each node, and --gpus is 8"),
        ("--sbatch=--gpus=8", "which is 4 for each node"),
        ("--sbatch='--ntasks-per-node 8'", "needs one task per node"),
        ("--sbatch=-N3", "the job has 2"),
        ("--sbatch='--qos=a -t 5'", "give --time to gptlaunch itself"),
        ("--sbatch='-p b' --partition a", "--partition is a"),
        ("--srun=--ntasks=16", "needs one task per node"),
        ("--memory 200", "a size with its unit"),
    ],
)
def test_a_line_that_contradicts_the_job_is_refused(option, expected):
    assert expected in refusal("--launcher slurm -g 8 -n 2", option)


def test_a_container_on_sbatch_goes_on_srun():
    shown = dry_run("--sbatch='--container-image=reg.example#a/b --qos=x' --sbatch=--container-writable")
    assert "container" not in shown["files"]["job.sbatch"].split("\n\n")[0].replace(os.getcwd(), "")
    job = shown["job"]
    assert (job["image"], job["container"], job["srun"]) == ("reg.example#a/b", "pyxis", ["--container-writable"])
    assert job["sbatch"] == ["--qos=x"]


def test_a_name_on_a_laptop_says_that_it_chose_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    errors = call("run --json --name exp1").json["errors"]
    assert len(errors) == 1
    assert errors[0].startswith("--name chose Slurm, and sbatch is not installed here")


@pytest.mark.wide
def test_slurm_grants_the_request_and_our_options_beat_the_shells(slurm):
    shell = {"SBATCH_PARTITION": "urgent", "SBATCH_TIMELIMIT": "1", "SQUEUE_PARTITION": "urgent", "SCANCEL_NAME": "x"}
    job = slurm.real("run --json --out run --partition main --time 30 --sbatch=--hold", JOB, env=shell).json
    assert any("SBATCH_PARTITION, SBATCH_TIMELIMIT" in warning for warning in job["warnings"])
    shown = slurm.ask("scontrol show job", job["slurm_job"]).split()
    assert {"Partition=main", "TimeLimit=00:30:00", f"MinMemoryNode={RUN.read_job().job.memory}"} <= set(shown)
    assert slurm.real("status run --json", env=shell).json["state"] == "queued"
    assert slurm.real("stop run --json", env=shell).json["state"] == "interrupted"
    assert slurm.is_empty()


@pytest.mark.wide
def test_a_job_that_no_node_can_hold_is_refused(slurm):
    result = slurm.real("run --preset gpt3-13b -g 2 --device cpu --partition main")
    assert result.code == 2
    assert "the partition's largest has 8.0" in result.err


@full
def test_a_job_that_slurm_has_requeued_is_still_queued_and_can_be_stopped(slurm):
    job_id = slurm.real("run --json --out run -n 2 --partition spot", JOB, "-s 999", env=slowed(0.3)).json["slurm_job"]
    wait_until(lambda: losses(RUN))
    urgent = slurm.ask(
        "sbatch --parsable --partition=urgent --nodes=2 --exclusive --output=/dev/null --wrap='sleep 200'"
    )
    try:
        wait_until(lambda: "PENDING" in slurm.ask("squeue --noheader --format=%T --jobs", job_id))
        assert slurm.real("status run --json").json["state"] == "queued"
        assert "is queued or running" in slurm.real("run --out run --resume auto").err
        assert slurm.real("stop run --json").json["state"] == "interrupted"
        assert job_id not in slurm.ask("squeue --noheader --format=%i").split()
    finally:
        slurm.ask("scancel", urgent)
    wait_until(slurm.is_empty)


@full
def test_deepspeeds_ranks_get_the_whole_grace_of_a_preemption(slurm):
    body = """
        def save(*_):
            time.sleep(45)
            open("saved", "w").close()
            sys.exit(143)
        signal.signal(signal.SIGTERM, save)
        report(step=1, loss=1)
        time.sleep(600)
    """
    options = words(script(body), "--backend deepspeed --device cpu --partition patient --grace 100")
    assert slurm.real("run --out run", options).code == 0
    wait_until(lambda: losses(RUN))
    slurm.ask("sbatch --partition=urgent --nodes=2 --exclusive --output=/dev/null --wrap=true")
    wait_until(slurm.is_empty, 200)
    assert Path("saved").exists()


@full
def test_a_frozen_node_requeues_the_job(slurm, train):
    env = slowed(0.3) | impatient(adds=True)
    assert slurm.real("run --out run -n 2 --launcher slurm --save-every 2", JOB, env=env).code == 0
    wait_until(lambda: len(losses(RUN)) >= 3)
    agent = slurm.agent_on("n2")
    for process in (agent, *agent.children(recursive=True)):
        process.suspend()
    wait_until(slurm.is_empty, 400)
    assert RUN.read_status()["state"] == "completed"
    assert "has not answered" in Sbatch.queue_log(RUN).read_text()
    assert losses(RUN) == losses(train(JOB, "-g 2"))


@pytest.mark.wide
def test_one_task_gets_the_whole_share_of_an_allocation_made_for_many(slurm):
    allocation = "salloc --nodes=1 --ntasks-per-node=2 --gpus-per-task=2 --cpus-per-task=1"
    command = words(slurm.head.prefix, allocation, [GPTLAUNCH], "run --device cpu", script(SHOWS_ENVIRONMENT))
    subprocess.run(command, env=os.environ | slurm.env, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    seen = json.loads(Path("seen").read_text())
    assert (seen["SLURM_STEP_GPUS"], seen["SLURM_CPUS_ON_NODE"]) == ("0,1,2,3", "2")


@full
def test_a_wait_outlasts_a_squeue_that_fails(slurm):
    Path("bin").mkdir()
    Path("bin/squeue").write_text(
        '#!/bin/sh\nmkdir failed 2>&- && { echo Socket timed out >&2; exit 1; }\nexec /usr/bin/squeue "$@"\n'
    )
    Path("bin/squeue").chmod(0o755)
    env = {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}"}
    result = slurm.real("run --json --out run --wait --device cpu", script("pass"), env=env)
    assert (result.code, result.json["state"]) == (0, "completed")
    assert Path("failed").exists()


def test_a_job_on_another_cluster_is_asked_after_there(monkeypatch):
    """That needs slurmdbd, so the commands are played."""
    Path("bin").mkdir()
    answers = {
        "sbatch": "echo '7;far'",
        "sinfo": "true",
        "squeue": """[ "$3" = --clusters=far ] && echo 'CLUSTER: far
PENDING (Priority)||7'""",
    }
    for name, answer in answers.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{answer}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    assert call("run --json --out run --sbatch=--clusters=far", JOB).json["slurm_job"] == "7"
    assert call("status run --json").json["slurm_state"] == "PENDING (Priority)"


@full
def test_many_hosts_behind_a_jump_host_are_all_reached(ssh):
    Path("hosts").write_text("behind-[1-32]\n")
    checks = ssh.real("doctor --json --device cpu --hostfile hosts").json["checks"]
    assert {(row["level"], len(row["hosts"])) for row in checks if row["check"] == "way to master"} == {("ok", 32)}


@pytest.mark.wide
def test_a_run_whose_lock_is_not_seen_from_here_is_still_running_and_can_be_stopped():
    with started("run --out run", script("report(step=1, loss=1); time.sleep(600)")) as process:
        wait_until(lambda: losses(RUN))
        # Another file in its place is free, as the lock is on another node.
        (RUN.control / "lock").unlink()
        (RUN.control / "lock").touch()
        assert call("status run --json").json["state"] == "running"
        assert "Another job is writing" in call("run --out run --resume auto").err
        assert call("stop run --json").json["state"] == "interrupted"
        assert process.wait(30) == 143


@pytest.mark.wide
@pytest.mark.parametrize(("option", "fix"), [("--cpus 99", "Use --cpus 2."), ("--memory 900G", "Use --memory 8G.")])
def test_a_request_beyond_every_node_is_refused_with_the_limit(slurm, option, fix):
    assert fix in slurm.real("run --partition main --device cpu", TINY, option).err


def test_no_requeue_is_warned_of():
    assert any("waits for you" in warning for warning in dry_run("--sbatch=--no-requeue")["warnings"])


def with_commands(monkeypatch, **bodies):
    for name, body in bodies.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.getcwd()}:{os.environ['PATH']}")


def test_a_plan_asks_slurm_nothing(monkeypatch):
    with_commands(monkeypatch, **dict.fromkeys(("srun", "sbatch", "sinfo"), f"touch {os.getcwd()}/asked"))
    assert call("plan --partition big --image site/torch:1 --hardware h100-80gb").code == 0
    assert not Path("asked").exists()


def test_a_run_that_slurm_rejects_at_the_last_moment_has_failed(monkeypatch):
    with_commands(monkeypatch, sinfo="", sbatch='[ "$1" = --test-only ] || { echo over quota >&2; exit 1; }')
    assert call("run --launcher slurm --device cpu --out run").code == 1
    status = call("status run --json").json
    assert status["state"] == "failed" and "over quota" in status["error"]


def test_an_unused_option_of_a_queue_is_named_with_every_queue_that_takes_it():
    warnings = " ".join(dry_run("--launcher local --partition big --wait")["warnings"])
    assert "--partition takes effect only in a job submitted to Slurm, and" in warnings
    assert "--wait takes effect only in a job submitted to Slurm or Kubernetes, and" in warnings


@pytest.mark.parametrize("sinfo", ["echo 'all*|8|1|(null)'", ""], ids=["the nodes state no memory", "nothing is known"])
def test_too_little_memory_is_warned_of_whatever_becomes_of_the_request(monkeypatch, sinfo):
    with_commands(monkeypatch, sinfo=sinfo)
    job, planned = Job(device="cpu", memory="1G"), NodeRequest(cpus=4, needed_mib=4096, memory_mib=8192)
    request = with_acceptable_request(job, planned, {}, lambda asking: "too many" if asking.cpus > 1 else None)
    assert "and --memory is 1G" in " ".join(request.warnings)
