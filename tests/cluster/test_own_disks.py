"""Nodes that share no disk, and a real S3 server: over ssh, with --node-rank, and on Kubernetes."""

import contextlib
import json
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import scripts, wheels
from tests.support.commands import call, impatient, real, slowed, started, wait_until
from tests.support.runs import QUICK, curve
from tests.support.s3 import KEYS, hasty
from tests.support.scripts import SLEEPS_ON_RANK_1, done, failed, write_project

pytestmark = pytest.mark.wide
full = pytest.mark.full
JOB = f"{QUICK} --device cpu --zero 3 --global-batch 8 -s 12 --save-every 3"
LLAMA = "--device cpu --script-args hf --script tiny_llama.py -s 12 --save-every 3"
OUTSIDE = "-- --output_dir outputs/llama"


def status(url):
    return done(call("status --json", url)).json


def stored_curve(s3, url):
    records = map(json.loads, s3.read(f"{url}/metrics.jsonl").splitlines())
    return {record["step"]: record["loss"] for record in records if "loss" in record}


def unbroken_llama(train, monkeypatch, zero):
    with monkeypatch.context() as patch:
        patch.chdir(tempfile.mkdtemp(dir=Path(os.environ["XDG_DATA_HOME"]).parent))
        write_project(pause_s=0)
        done(train.command(LLAMA, "-g 2 --out whole --zero", zero))
        return scripts.losses("whole")


def is_step_9(request):
    return request.writes("/checkpoints/") and "-9." in request.path


@pytest.fixture
def rented(ssh, s3, monkeypatch):
    """The working folder is on a disk that no host sees."""
    monkeypatch.setattr(ssh, "env", ssh.env | s3.reachable_from(ssh.head, "10.99.0.1"))
    ssh.env |= impatient() | hasty(adds=True)
    ssh.site = Path("site").absolute()
    monkeypatch.chdir(tempfile.mkdtemp(dir=ssh.own))
    return ssh


def slow_down(cluster, monkeypatch, seconds=0.3):
    with monkeypatch.context() as patch:
        patch.chdir(cluster.site.parent)
        before = Path("site/sitecustomize.py").read_text()
        slowed(seconds)
        Path("site/sitecustomize.py").write_text(before + Path("site/sitecustomize.py").read_text())


def lose_both_hosts_in_an_upload(cluster, s3, url, *options):
    held = s3.hold(lambda request: is_step_9(request) and request.client == cluster.ADDRESSES["beta"])
    with cluster.started("run --hostfile", cluster.hostfile, "--store", url, *options) as process:
        wait_until(lambda: held.held or process.poll() is not None, 240)
        assert held.held, process.stderr.read()
        wait_until(lambda: any(map(is_step_9, s3.requests)))
        with cluster.down("alpha"), cluster.down("beta"):
            process.kill()
    held.set()
    assert s3.steps(url) == [3, 6]
    assert not list(cluster.own_disk("alpha").iterdir())
    shutil.rmtree(os.getcwd())
    os.chdir(tempfile.mkdtemp(dir=cluster.own))


@full
def test_the_trainer_outlives_both_hosts_and_goes_on_in_another_layout(rented, s3, train, monkeypatch):
    url = s3.new_url()
    Path("notes.txt").write_text("".join(f"{number} squared is {number**2}.\n" for number in range(2000)))
    whole = [loss for _, loss, _ in curve(train(JOB, "-g 2 --data", Path("notes.txt").absolute()).path)]
    slow_down(rented, monkeypatch)
    lose_both_hosts_in_an_upload(rented, s3, url, JOB, "--data notes.txt")
    Path("others").write_text("gamma slots=1\nalpha slots=1\n")
    done(rented.real("run --hostfile others --mp 2 --zero 0 --resume", url))
    assert list(stored_curve(s3, url).values()) == pytest.approx(whole, abs=1e-5)
    assert (s3.steps(url), status(url)["attempts"][1]["first_step"]) == ([3, 6, 9, 12], 7)
    assert len([key for key in s3.sizes(url) if "step-9." in key and key.endswith("manifest.json")]) == 1
    assert not rented.leftovers()


@full
@pytest.mark.parametrize("zero", [2, 3])
def test_a_trainer_script_under_zero_outlives_both_hosts(rented, s3, train, monkeypatch, zero):
    url, whole = s3.new_url(), unbroken_llama(train, monkeypatch, zero)
    write_project()
    lose_both_hosts_in_an_upload(rented, s3, url, LLAMA, "--zero", zero, OUTSIDE if zero == 2 else "")
    Path("others").write_text("gamma slots=1\nalpha slots=1\n")
    s3.reset()
    done(rented.real("run --hostfile others --resume", url))
    assert stored_curve(s3, url) == whole
    fetched = {(one.client, one.path.rpartition("/")[2]) for one in s3.requests if "optim_states" in one.path}
    shards = [f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1)]
    assert fetched == {(rented.ADDRESSES["gamma"], shards[0]), (rented.ADDRESSES["alpha"], shards[1])}
    assert "rank 1 is done" in call("logs --rank 1", url).out
    done(call("export --out model", url))
    if zero == 2:
        assert s3.read(f"{status(url)['result']}/model.safetensors")


def test_hosts_with_their_own_disks_need_a_store_and_then_fetch_only_their_share(rented, s3, train):
    url, hosts = s3.new_url(), ("--hostfile", rented.hostfile)
    done(train.command(JOB, "-g 2 -s 3 --out first --store", url))
    s3.reset()
    done(rented.real("run -s 6 -g 1 --keep 1 --out second --resume", url, *hosts))
    assert curve("second") == curve(
        train(JOB, "-g 2 -s 6", "--resume", Path("first/checkpoints/step-3"), "--out whole").path
    )
    fetched = {(one.client, one.path[-19:]) for one in s3.requests if one.method == "GET" and "/rank-" in one.path}
    tensors = {pair for pair in fetched if pair[1].endswith("safetensors")}
    assert tensors == {("10.99.0.2", "ank-0-0.safetensors"), ("10.99.0.3", "ank-1-0.safetensors")}
    assert s3.steps(url) == [6]
    assert status("second")["checkpoint"].startswith(f"{url}/checkpoints/step-6.")
    for name in ("alpha", "beta"):
        disk = rented.own_disk(name) / Path.cwd().name
        stored = [path.read_bytes() for path in disk.rglob("*") if path.is_file()]
        assert not any(KEYS["AWS_SECRET_ACCESS_KEY"].encode() in content for content in stored)
        assert {path.parent.name for path in disk.rglob("*.safetensors")} == {"step-6"}


@full
def test_without_a_store_the_job_is_refused_with_that_advice(rented):
    result = rented.real("run --hostfile", rented.hostfile, JOB)
    assert result.code == 2
    assert "or give --store URL" in result.err


@full
def test_stacks_stops_and_failures_travel_over_the_network(rented, s3):
    url, hosts = s3.new_url(), ("--hostfile", rented.hostfile)
    Path("train.py").write_text(
        SLEEPS_ON_RANK_1.replace('pathlib.Path("asleep").touch()', 'print("asleep", flush=True)')
    )
    with rented.started(
        "run --device cpu --backend fsdp --script train.py --grace 5s --out run --store", url, *hosts
    ) as process:
        wait_until(lambda: "asleep" in call("logs --rank 1 run").out or process.poll())
        assert process.poll() is None, process.stderr.read()
        assert "read_shard" in done(call("stacks run")).out
        assert done(call("stop --json run")).json["state"] == "interrupted"
        assert process.wait(30) == 143
    Path("train.py").write_text("import os\nprint('first')\nassert os.environ['RANK'] == '0', 'no such shard'\n")
    said = failed(rented.real("run --resume auto --out run --code current --max-restarts 1"))
    assert "Rank 1 on beta" in said
    assert "no such shard" in said
    assert (status(url)["state"], call("logs --rank 1", url).out.count("first\n")) == ("failed", 2)
    assert not rented.leftovers()


@full
def test_a_restart_waits_for_a_wiped_host_and_gives_it_the_run_again(rented, s3, train, monkeypatch):
    url = s3.new_url()
    slow_down(rented, monkeypatch)
    with rented.started("run --max-restarts 1 --out run --hostfile", rented.hostfile, JOB, "--store", url) as process:
        wait_until(lambda: s3.steps(url))
        with rented.down("alpha"):
            pass
        assert process.wait(240) == 0, process.stderr.read()
    assert curve("run") == curve(train(JOB, "-g 2").path)


@full
def test_a_job_goes_on_with_the_host_that_is_left(rented, s3, train, monkeypatch):
    url = s3.new_url()
    slow_down(rented, monkeypatch)
    with rented.started("run --min-nodes 1 --out run --hostfile", rented.hostfile, JOB, "--store", url) as process:
        wait_until(lambda: s3.steps(url))
        with rented.down("alpha"):
            assert process.wait(240) == 0, process.stderr.read()
    whole = [loss for _, loss, _ in curve(train(JOB, "-g 2").path)]
    assert list(stored_curve(s3, url).values()) == pytest.approx(whole, abs=1e-5)


@full
def test_what_the_hosts_could_not_upload_is_uploaded_by_the_resume(rented, s3):
    url = s3.new_url()
    s3.mishap = lambda request: 503 if request.writes("/checkpoints/") else None
    said = failed(rented.real("run --out run --grace 4s --hostfile", rented.hostfile, JOB, "-s 3 --store", url))
    assert "last upload has failed" in said
    s3.reset()
    done(rented.real("run --resume run"))
    assert (s3.steps(url), s3.state(url), status(url)["attempts"][1]["first_step"]) == ([3], "completed", None)


@full
def test_with_node_rank_only_node_0_needs_the_job(s3, train, monkeypatch):
    url, whole = s3.new_url(), unbroken_llama(train, monkeypatch, 2)
    Path("disk").mkdir()
    monkeypatch.chdir("disk")
    write_project(pause_s=0.2)
    apart = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && cd "$0" && exec "$@"', os.getcwd()]
    place = "-n 2 --master-addr 127.0.0.1 --node-rank"
    with (
        started("run", place, 0, LLAMA, "--zero 2 --out run --store", url) as first,
        started("run", place, 1, "--store", url, prefix=apart) as second,
    ):
        wait_until(lambda: s3.steps(url) or first.poll(), 240)
        second.terminate()
        assert (first.wait(90), second.wait(90)) == (143, 143), first.stderr.read()
    assert max(s3.steps(url)) == max(stored_curve(s3, url))
    for _ in ("goes on", "has nothing left to do"):
        with started("run", place, 1, "--resume", url, prefix=apart) as second:
            done(real("run", place, 0, "--resume", url))
            assert second.wait(30) == 0
    assert stored_curve(s3, url) == whole


@full
def test_a_stored_run_goes_on_through_slurm(slurm, s3, train):
    url, env = s3.new_url(), s3.reachable_from(slurm.head)
    done(train.command(JOB, "-g 2 -s 6 --decay-steps 12 --out first --store", url))
    shutil.rmtree("first")
    done(slurm.real("run --partition main -n 2 -g 1 -s 12 --wait --resume", url, env=env))
    assert (s3.steps(url), s3.state(url)) == ([3, 6, 9, 12], "completed")
    queued = done(slurm.real("run --json --sbatch=--hold --partition main -s 15 --resume", url, env=env)).json
    assert status(url)["state"] == "queued"
    done(slurm.real("stop", queued["out"], env=env))
    assert status(url)["state"] == "interrupted"


@pytest.fixture(scope="module")
def plain_python(tmp_path_factory):
    """It has the frameworks. It lacks gptlaunch and two of its libraries, which only its pip can find."""
    folder, lacking = tmp_path_factory.mktemp("image"), ("obstore", "pathspec")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if not (entry.name.startswith(lacking) or "gptlaunch" in entry.name):
            (packages / entry.name).symlink_to(entry)
    wheels.pack(lacking, folder)
    (folder / "pip.conf").write_text(f"[install]\nno-index = true\nfind-links = {folder}\n")
    return folder / "bin/python"


@pytest.fixture
def pods(kubernetes, s3, monkeypatch):
    store = s3.reachable_from(kubernetes.head)
    monkeypatch.setattr(kubernetes, "env", kubernetes.env | store)
    kubernetes.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "store"}, "stringData": KEYS})
    kubernetes.job = "--image registry.example/plain:1 --secret store --memory 3G --cpus 1"
    Path("project").mkdir()
    monkeypatch.chdir("project")
    return kubernetes


def ending(cluster, url):
    def ended():
        seen = done(cluster.real("status --json", url)).json
        return seen["kubernetes_state"] is None and seen

    return wait_until(ended, 400)


def lose_both_pods_in_an_upload(cluster, s3, url):
    held = s3.hold(lambda request: is_step_9(request) and re.search("rank.1", request.path))
    wait_until(lambda: held.held or cluster.listed("jobs")[0]["status"].get("failed"), 300)
    assert held.held, cluster.ask("logs -l app.kubernetes.io/managed-by=gptlaunch --tail 40")
    cluster.kill(1)
    with contextlib.suppress(AssertionError, IndexError):
        cluster.kill(0)
    held.set()
    assert s3.steps(url) == [3, 6]


@full
def test_pods_with_no_volume_outlive_their_loss_and_the_run_goes_on_in_another_layout(pods, s3, train):
    url, long = s3.new_url(), "-s 15 --decay-steps 15"
    Path("notes.txt").write_text("".join(f"{number} squared is {number**2}.\n" for number in range(2000)))
    whole = [loss for _, loss, _ in curve(train(JOB, long, "-g 2 --data", Path("notes.txt").absolute()).path)]
    os.chdir("..")
    pods.set_image_variables(slowed(0.4))
    os.chdir("project")
    done(pods.real("run -n 2 --data notes.txt", pods.job, JOB, "--decay-steps 15 --store", url))
    Path("notes.txt").unlink()
    assert "is queued or running" in pods.real("run -n 2", pods.job, JOB, "--resume auto --store", url).err
    lose_both_pods_in_an_upload(pods, s3, url)
    assert ending(pods, url)["state"] == "completed"
    done(pods.real("run --wait --mp 2 --zero 0 -s 15 --resume", url))
    assert list(stored_curve(s3, url).values()) == pytest.approx(whole, abs=1e-5)
    assert "@gptlaunch" not in pods.ask("logs -l app.kubernetes.io/managed-by=gptlaunch --tail 100")


@full
def test_a_script_runs_in_an_image_without_gptlaunch_and_outlives_its_pods(pods, s3, train, monkeypatch, plain_python):
    url, whole = s3.new_url(), unbroken_llama(train, monkeypatch, 2)
    assert subprocess.run([plain_python, "-P", "-c", "import launcher"], capture_output=True).returncode
    write_project(pause_s=0.5)
    done(pods.real("run -n 2 --zero 2", pods.job, LLAMA, "--python", plain_python, "--store", url, OUTSIDE))
    for file in list(Path().iterdir()):
        file.unlink()
    lose_both_pods_in_an_upload(pods, s3, url)
    seen = ending(pods, url)
    assert (seen["state"], seen["attempts"][1]["first_step"]) == ("completed", 7)
    assert stored_curve(s3, url) == whole
    assert s3.read(f"{seen['result']}/model.safetensors")
    assert not list(Path().iterdir())


@full
@pytest.mark.parametrize("releaser", ["status", "pod"])
def test_a_pod_on_a_dead_node_does_not_block_the_job(pods, s3, releaser):
    url, account = s3.new_url(), f"trainer-{releaser}"
    pods.ask("create serviceaccount", account)
    if releaser == "pod":
        pods.ask("create role free-pods --verb=list,patch,delete --resource=pods")
        pods.ask(f"create rolebinding free-pods --role=free-pods --serviceaccount=default:{account}")
    os.chdir("..")
    pods.set_image_variables(slowed(0.4))
    placing = f"--service-account {account} --node-selector pool=two --toleration spot=true:NoSchedule"
    done(pods.real("run -n 2", pods.job, JOB, placing, "--store", url))
    wait_until(lambda: s3.steps(url))
    assert {pod["spec"]["nodeName"] for pod in pods.listed("pods")} == {"two"}
    pods.kill_with_its_node(1)
    if releaser == "status":
        ending(pods, url)
    wait_until(lambda: s3.state(url) == "completed", 400)


@full
def test_a_job_is_watched_and_stopped_by_its_url(pods, s3):
    url = s3.new_url()
    done(pods.real("run", pods.job, JOB, "--queue research --store", url))
    assert done(pods.real("status --json", url)).json["state"] == "queued"
    assert done(pods.real("stop --json", url)).json["state"] == "interrupted"
    os.chdir("..")
    pods.set_image_variables(slowed(0.4))
    done(pods.real("run", pods.job, JOB, "-s 500 --save-every 100 --store", url))
    wait_until(lambda: done(pods.real("status --json", url)).json["last"])
    assert "_train" in done(pods.real("stacks", url)).out
    stopped = done(pods.real("stop --json", url, env={"XDG_DATA_HOME": str(Path("another laptop").absolute())})).json
    assert (stopped["state"], [stopped["last"]["step"]]) == ("interrupted", s3.steps(url))
    assert pods.listed("pods") == []
    assert "1/500" in done(pods.real("logs", url)).out


@full
def test_a_refusal_in_the_pod_reaches_the_user(pods, s3):
    url = s3.new_url()
    said = failed(pods.real("run --wait", pods.job, JOB, "--data /in/no/image --vocab 256 --store", url))
    assert "/in/no/image is not a file" in said
    assert ending(pods, url)["state"] == "failed"
    pods.ask("delete jobs --all")
    assert "/in/no/image is not a file" in ending(pods, url)["error"]
