"""`--min-nodes`: a job that loses a node for good keeps its loss curve."""

import contextlib
import re
import subprocess
from pathlib import Path

import pytest

from launcher.job.settings import Settings
from launcher.job.sources import saved_job_source
from launcher.preflight.check import check_job
from launcher.preflight.request import Purpose, Request
from launcher.preflight.resources.min_nodes import largest_layout
from launcher.store.run.folder import RunFolder
from tests.support.commands import TINY, dry_run, in_every_python, refusal, slowed, wait_until
from tests.support.gpu_node import with_torch_for_cuda
from tests.support.scripts import done, script, write_project
from tests.support.training import losses

RUN = RunFolder("run")
JOB = f"{TINY} --device cpu --backend fsdp --precision fp32 -s 12 --global-batch 12"
full = pytest.mark.full


@pytest.fixture(autouse=True)
def _hosts(_own_folder):
    Path("hosts").write_text("alpha\nbeta port=2222\ngamma\n")


def losing(ssh, name, *options, env=None):
    with ssh.started("run --out run --save-every 2 --hostfile hosts", JOB, *options, env=env or slowed(0.3)) as process:
        wait_until(lambda: len(losses(RUN)) >= 3)
        with ssh.down(name):
            return process.wait(240), process.stderr.read()


@pytest.mark.wide
@pytest.mark.parametrize("lost", ["gamma", "alpha"])
@pytest.mark.full
def test_three_nodes_lose_one_and_end_with_the_uninterrupted_losses(ssh, train, lost):
    code, errors = losing(ssh, lost, "--min-nodes 2")
    assert code == 0, errors
    assert f"Node {lost}" in errors
    assert "Authorised users only" not in errors
    assert f"without {lost}" in ssh.real("status run").out
    assert losses(RUN) == pytest.approx(losses(train(JOB, "-g 3")), abs=1e-4)
    job = RUN.read_job().job
    assert (job.nodes, job.global_batch, job.lost_hosts) == (2, 12, (lost,))
    assert RUN.read_status()["hosts"] == [name for name in ("alpha", "beta", "gamma") if name != lost]
    assert ssh.leftovers() == []
    again = dry_run("--resume run -s 20")["job"]
    assert (again["nodes"], again["batch"], "lost_hosts" in again) == (3, 4, False)


@full
def test_a_spare_takes_the_place_of_a_lost_node_and_the_losses_stay_bitwise(ssh, train):
    code, errors = losing(ssh, "beta", "-n 2 --min-nodes 2")
    assert code == 0, errors
    assert RUN.read_status()["hosts"] == ["alpha", "gamma"]
    assert losses(RUN) == losses(train(JOB, "-g 2"))


@full
@pytest.mark.parametrize("how", ["--backend fsdp --zero 0", "--zero 2", "--zero 3 --global-batch 6"])
def test_a_trainer_script_goes_on_with_fewer_nodes_and_the_same_global_batch(ssh, train, how):
    write_project(pause_s=0)
    # The eleventh step would have an epoch's last samples, which the Trainer pads by the number of ranks.
    job = f"--device cpu --script tiny_llama.py --script-args hf --precision fp32 -s 10 --save-every 2 --lr 0.01 {how}"
    job += " --weight-decay 0.5"
    done(train.command(job, "-g 3 --out whole"))
    write_project(pause_s=0.5)
    with ssh.started("run --out run --hostfile hosts --min-nodes 2", job) as process:
        wait_until(lambda: len(losses(RUN)) >= 4)
        with ssh.down("gamma"):
            assert process.wait(300) == 0, process.stderr.read()
    assert (RUN.read_job().job.nodes, RUN.settings_in_effect()["global_batch"]) == (2, 6)
    assert ssh.real("status --json run").json["attempts"][1]["first_step"] > 2
    assert losses(RUN) == pytest.approx(losses(RunFolder("whole")), abs=1e-4)
    assert not Path("run/.universal").exists()


@full
def test_a_spare_takes_the_place_of_a_host_with_a_bad_card_after_a_crash_and_before_a_start(ssh):
    # Only beta does not see this file, and so only its card stays healthy.
    ailment = ssh.private / "ailment"
    Path("hosts").write_text("alpha\nbeta port=2222\n")
    body = f"if not os.path.exists('hurt'): open('hurt', 'w'); open('{ailment}', 'w').write('ecc'); sys.exit(1)"
    job = f"run --hostfile hosts -n 1 -g 2 --min-nodes 1 --env SICK_CARD {script(body)}"
    env = with_torch_for_cuda() | {"SICK_CARD": str(ailment)}
    try:
        for out in ("run", "second"):
            said = done(ssh.real(job, "--out", out, env=env)).err
            assert re.search("n alpha[,:] GPU 1 .* uncorrected memory errors", said)
            assert RunFolder(out).read_status()["hosts"] == ["beta"]
    finally:
        ailment.unlink()


@full
def test_a_restart_on_hosts_keeps_their_imports(ssh):
    body = "time.sleep(3)\n"
    body += "if not os.path.exists('again'): open('again', 'w'); os.kill(os.getpid(), 9)"
    Path("train.py").write_text(f"import os, time, torch\nprint('forked by', os.getppid())\n{body}")
    done(ssh.real("run --hostfile hosts --device cpu --max-restarts 1 --out run --backend fsdp --script train.py"))
    parents = re.findall(r"forked by (\d+)", RUN.rank_log(2).read_text())
    assert parents == [parents[0]] * 2
    assert ssh.leftovers() == []


@full
def test_a_launch_needs_all_its_hosts_and_says_so(ssh):
    with ssh.down("gamma"):
        assert "take it out of the hostfile" in ssh.real("run --hostfile hosts --min-nodes 2", JOB).err


@full
def test_a_tensor_parallel_job_gets_another_layout(ssh, train):
    options = "--backend deepspeed --hidden 48 --heads 6"
    code, errors = losing(ssh, "gamma", options, "--mp 3 --min-nodes 2")
    assert code == 0, errors
    assert (RUN.read_job().job.backend, RUN.read_job().job.world_size) == ("deepspeed", 2)
    assert losses(RUN) == pytest.approx(losses(train(JOB, options, "-g 1")), abs=1e-4)


@full
def test_too_few_nodes_end_the_job_after_a_bounded_wait(ssh):
    hurry = "if 'RANK' not in os.environ:\n    from launcher.runner import recovery\n    recovery._RETURN_S = 3\n"
    env = slowed(0.3) | in_every_python(hurry, adds=True)
    code, errors = losing(ssh, "gamma", "--min-nodes 3", env=env)
    assert code == 1
    assert "Without gamma, the hosts that are left number 2, and --min-nodes is 3" in errors
    assert RUN.read_status()["state"] == "failed"


@full
def test_a_job_that_waits_for_hosts_is_running_and_can_be_stopped(ssh):
    with ssh.started("run --out run --hostfile hosts --min-nodes 3", JOB, env=slowed(0.3)) as process:
        wait_until(lambda: losses(RUN))
        with ssh.down("gamma"):
            wait_until(lambda: "Looking for hosts" in process.stderr.readline())
            assert ssh.real("status run --json").json["state"] == "running"
            assert ssh.real("stop run --json").json["state"] == "interrupted"
            assert process.wait(30) == 143


@full
def test_a_slurm_job_goes_on_in_what_is_left_of_its_allocation(slurm, train):
    assert (
        slurm.real("run --out run --launcher slurm -n 2 --min-nodes 1 --save-every 2", JOB, env=slowed(0.3)).code == 0
    )
    wait_until(lambda: len(losses(RUN)) >= 3)
    slurm.ask("scontrol update NodeName=n2 State=DOWN Reason=test")
    try:
        wait_until(slurm.is_empty, 300)
    finally:
        # It may have come back by itself.
        with contextlib.suppress(subprocess.CalledProcessError):
            slurm.ask("scontrol update NodeName=n2 State=RESUME")
    assert (RUN.read_status()["state"], RUN.read_status()["hosts"]) == ("completed", ["n1"])
    assert losses(RUN) == pytest.approx(losses(train(JOB, "-g 2")), abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "left", "expected"),
    [
        ({"global_batch": 96}, 3, {"nodes": 3, "mp": 1, "batch": 2}),
        ({"global_batch": 32, "heads": 1, "layers": 1}, 3, {"nodes": 2, "batch": 1}),
        ({"global_batch": 96, "backend": "fsdp", "zero": 3, "shard_size": 32}, 3, {"nodes": 3, "shard_size": 24}),
        ({"global_batch": 24, "mp": 8, "batch": 6, "ckpt_layers": 2}, 3, {"mp": 8, "batch": 4, "ckpt_layers": 2}),
        ({"global_batch": 96}, 1, None),
    ],
)
def test_the_layout_for_fewer_nodes_keeps_what_it_can(flags, left, expected):
    flags = {"nodes": 4, "gpus": 8, "min_nodes": 2, "launcher": "slurm", **flags}
    with check_job(Request(flags), Purpose.DRY_RUN) as checked:
        saved = Settings([saved_job_source({"format": 1, **checked.job.to_json()}, "it")])
        layout = largest_layout(checked.job, saved, checked.target, left)
    assert layout is None if expected is None else layout.items() >= expected.items()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--min-nodes 1", "needs the hosts of a --hostfile or of a Slurm job"),
        ("--hostfile hosts --min-nodes 4", "Use --min-nodes 3"),
        ("--hostfile hosts --min-nodes 2 --script json.tool --no-integrations", "only go on with a spare"),
        ("--hostfile hosts --min-nodes 2 --no-save", "--no-save makes none"),
        ("--volume a:/a --image b -n 2 --min-nodes 1", "needs the hosts"),
    ],
)
def test_min_nodes_is_refused_where_it_cannot_work(options, expected):
    assert expected in refusal(options)


def test_a_job_that_could_not_shrink_is_told_so_before_its_launch():
    warnings = dry_run("--hostfile hosts --min-nodes 2 -l 1 -e 1 --global-batch 3")["warnings"]
    assert any("--min-nodes cannot shrink this job" in warning for warning in warnings)
