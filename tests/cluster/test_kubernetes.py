"""Jobs on a real API server, Job controller and scheduler, from a laptop that does not see the volume."""

import json
import os
import shutil
from pathlib import Path

import pytest

from launcher.store.run.folder import RunFolder
from tests.support.commands import TINY, slowed, wait_until
from tests.support.runs import curve, steps_in
from tests.support.scripts import SLEEPS_ON_RANK_1
from tests.support.training import losses

pytestmark = pytest.mark.wide

JOB = f"{TINY} --backend fsdp --precision fp32 -s 12"
full = pytest.mark.full


def submit(cluster, *options, name="run", env=None):
    return cluster.real("run --json", cluster.options, "--out", cluster.mount / name, *options, env=env)


def status(cluster, name="run"):
    result = cluster.real("status --json", cluster.mount / name)
    assert result.code == 0, result.err
    return result.json


def final_status(cluster):
    return wait_until(lambda: (now := status(cluster))["kubernetes_state"] is None and now)


def has_reached(cluster, step):
    return (RunFolder(cluster.claim / "run").last_metrics() or {"step": 0})["step"] >= step


@pytest.mark.full
def test_two_pods_give_the_single_node_losses_across_an_eviction(kubernetes, train):
    kubernetes.set_image_variables(slowed(0.4))
    out, run = kubernetes.mount / "run", RunFolder(kubernetes.claim / "run")
    with kubernetes.started("run --wait -n 2", kubernetes.options, JOB, "--out", out) as waiting:
        wait_until(lambda: has_reached(kubernetes, 2))
        kubernetes.evict(1)
        assert waiting.wait(240) == 0, waiting.stderr.read()
    assert losses(run) == losses(train(JOB, "--device cpu -g 2"))
    evicted_at, last = steps_in(run.path / "checkpoints")
    assert 2 <= evicted_at < last == 12
    assert not out.exists()

    seen = status(kubernetes)
    assert (seen["state"], seen["last"], seen["checkpoint"]) == (
        "completed",
        run.last_metrics(),
        f"{out}/checkpoints/step-12",
    )
    log = kubernetes.real("logs", out).out
    assert [log.count(text) for text in (" 1/12", f"continuing after step {evicted_at}", "step 12/12")] == [1, 1, 1]
    assert "@gptlaunch" not in log
    assert "already holds a run" in submit(kubernetes, JOB).err


@pytest.mark.full
def test_a_stopped_job_stays_stopped_and_resumes_by_its_path_alone(kubernetes, train):
    kubernetes.set_image_variables(slowed(0.4))
    out = kubernetes.mount / "run"
    assert submit(kubernetes, JOB, "-g 2").json["state"] == "queued"
    assert "is queued or running" in submit(kubernetes, JOB, "-g 2 --resume auto").err
    wait_until(lambda: has_reached(kubernetes, 2))
    stopped = kubernetes.real("stop --json", out).json
    assert (stopped["state"], stopped["checkpoint"]) == (
        "interrupted",
        f"{out}/checkpoints/step-{stopped['last']['step']}",
    )
    assert kubernetes.listed("jobs") == kubernetes.listed("pods") == []

    kubernetes.set_image_variables({})
    resumed = kubernetes.real("run --json --wait --resume", out)
    assert (resumed.code, resumed.json["out"], resumed.json["last"]["step"]) == (0, str(out), 12), resumed.err
    assert losses(RunFolder(kubernetes.claim / "run")) == losses(train(JOB, "--device cpu -g 2"))


@full
def test_the_state_is_right_from_a_log_whose_beginning_is_gone(kubernetes):
    kubernetes.set_image_variables(slowed(0.4))
    submit(kubernetes, JOB, "-s 500")
    wait_until(lambda: has_reached(kubernetes, 5))
    (kubernetes.folder / "rotated").touch()
    seen = wait_until(lambda: (now := status(kubernetes))["last"] and now)
    assert (seen["state"], seen["has_begun"]) == ("running", True)
    assert seen["started_at"]
    stopped = kubernetes.real("stop --json", kubernetes.mount / "run").json
    assert "queue" not in stopped["error"]
    assert kubernetes.real("run --dry-run --resume", kubernetes.mount / "run").code == 0


@full
def test_a_stop_through_the_folder_is_not_taken_for_an_eviction(kubernetes):
    kubernetes.set_image_variables(slowed(0.4))
    submit(kubernetes, JOB, "-n 2 -s 500")
    wait_until(lambda: has_reached(kubernetes, 2))
    RunFolder(kubernetes.claim / "run").messages.ask_to_stop()
    assert final_status(kubernetes)["state"] == "interrupted"


@full
@pytest.mark.parametrize("index", [0, 1])
def test_a_job_outlives_a_pod_that_is_killed(kubernetes, train, index):
    kubernetes.set_image_variables(slowed(0.4))
    submit(kubernetes, JOB, "-n 2 --save-every 2")
    wait_until(lambda: has_reached(kubernetes, 5))
    kubernetes.kill(index)
    assert final_status(kubernetes)["state"] == "completed"
    assert curve(kubernetes.claim / "run") == curve(train(JOB, "--device cpu -g 2").path)


@full
def test_a_refusal_in_the_pod_fails_the_job_at_once_and_is_shown(kubernetes):
    result = submit(kubernetes, JOB, "-n 2 --wait --data", kubernetes.mount / "typo")
    assert (result.code, result.json["state"]) == (1, "failed")
    assert "typo is not a file, a folder or a prefix" in result.json["error"]
    assert kubernetes.listed("jobs")[0]["status"]["failed"] <= 2

    # The failed Job makes way for the next.
    (kubernetes.claim / "typo").write_text("some text " * 999)
    result = submit(kubernetes, JOB, "-s 2 --wait --data", kubernetes.mount / "typo")
    assert result.code == 0, result.err


@full
def test_a_run_that_the_laptop_does_not_know_of_is_left_alone(kubernetes):
    assert submit(kubernetes, JOB, "-s 2 --wait").code == 0
    before = (kubernetes.claim / "run/status.json").read_bytes()
    result = submit(kubernetes, JOB, "--wait", env={"XDG_STATE_HOME": str(Path("another laptop").absolute())})
    assert "already holds a run" in result.json["error"]
    assert (kubernetes.claim / "run/status.json").read_bytes() == before


@full
def test_a_resume_takes_new_data_and_keeps_its_size_or_is_refused(kubernetes):
    for name in ("a.txt", "b.txt"):
        (kubernetes.claim / name).write_text(name * 999)
    assert submit(kubernetes, JOB, "-n 2 -s 2 --wait --data", kubernetes.mount / "a.txt").code == 0
    blind = submit(kubernetes, "--resume auto -s 3 --wait", env={"XDG_STATE_HOME": str(Path("other").absolute())})
    assert "too small for it. Use --nodes 2 --gpus 1 --layers 2 --hidden 32" in blind.json["error"]
    seen_on_volume = kubernetes.real("status --json", kubernetes.claim / "run").json
    assert (seen_on_volume["state"], "too small for it" in seen_on_volume["error"]) == ("failed", True)

    result = submit(kubernetes, "--resume auto -s 4 --wait --data", kubernetes.mount / "b.txt")
    assert result.code == 0, result.err
    job = RunFolder(kubernetes.claim / "run").read_job().job
    assert (job.nodes, job.hidden, result.json["last"]["step"]) == (2, 32, 4)

    # A launch that the Pod refuses leaves no mark on the next.
    out = kubernetes.mount / "run"
    assert kubernetes.real("run --wait -s 1 --lr 0.5 --resume", out).code == 1
    for resumed in ([out], [out / "checkpoints/step-2", "--out", kubernetes.mount / "branch"]):
        planned = kubernetes.real("run --dry-run --json -s 9 --resume", resumed).json
        assert (planned["job"]["lr"], planned["job"]["hidden"], "job.yaml" in planned["files"]) == (1e-3, 32, True)
    assert "on a volume that is not mounted here" in kubernetes.real("report", out).err
    assert "has no stacks" in kubernetes.real("stacks", out).err

    # A folder that has been removed is started anew only by the whole job.
    shutil.rmtree(kubernetes.claim / "run")
    assert "holds no run to continue" in submit(kubernetes, "--resume auto --wait").json["error"]
    assert submit(kubernetes, JOB, "-s 1 --wait").code == 0


@full
def test_an_image_without_gptlaunch_is_named_as_the_cause(kubernetes):
    result = submit(kubernetes, JOB, "--wait --python /usr/bin/python3")
    assert result.code == 1
    assert "The image must hold gptlaunch" in result.json["error"]


@pytest.mark.full
def test_text_stays_text_and_secrets_go_by_reference(kubernetes):
    awkward = ["$(GPTLAUNCH_HOST) $$ $HOME", "a: b\n- c #d", "'\"\\", "\U0001f600\u2028\x7f"]
    name = 'it\'s "1": $(HOME) \U0001f600'
    (kubernetes.claim / "show.py").write_text(
        "import json, os, sys\njson.dump([sys.argv[2:], dict(os.environ)], open(sys.argv[1], 'w'))"
    )
    kubernetes.ask("create secret generic hub --from-literal=HF_TOKEN=hunter2-hf")
    options = ["--script", kubernetes.mount / "show.py", "--secret", "hub", "--env", "MINE", "--env", "HF_TOKEN"]
    result = submit(
        kubernetes,
        "--wait --backend fsdp",
        [*options, "--", kubernetes.mount / "seen", *awkward],
        name=name,
        env={"MINE": awkward[0], "HF_TOKEN": "hunter2-laptop"},
    )
    assert result.code == 0, result.err
    arguments, env = json.loads((kubernetes.claim / "seen").read_text())
    assert arguments == awkward
    assert (env["MINE"], env["HF_TOKEN"]) == (awkward[0], "hunter2-hf")
    assert RunFolder(kubernetes.claim / name).holds_run()
    assert "hunter2" not in kubernetes.ask("get jobs -o json")


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--cpus 5", "No node can hold a Pod with cpu=5"),
        ("--device cuda -g 8", "nvidia.com/gpu=0. Ask for less"),
        ("-n 3 --resource example.com/link=1", "the nodes can hold 2"),
        ("--secret absent", "the Secret absent, and the namespace default has none"),
        ("--volume other:/other", "the PersistentVolumeClaim other"),
        ("--namespace nowhere", "has no namespace nowhere"),
        ("--namespace nowhere --force", 'namespaces "nowhere" not found'),
        ("--resource link=1 --force", "Kubernetes would reject this job"),
    ],
)
def test_what_the_cluster_cannot_give_is_refused_first(control_plane, options, expected):
    result = submit(control_plane, JOB, options)
    assert result.code == 2
    assert expected in result.err
    assert control_plane.listed("jobs") == []
    assert not Path(os.environ["XDG_STATE_HOME"]).exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--cpus 5 --force", "Unschedulable: 0/2 nodes are available: 2 Insufficient cpu"),
        ("--image registry.example/missing:1", "ErrImagePull: manifest unknown"),
        ("--queue research", "Suspended"),
    ],
)
def test_a_job_that_cannot_start_shows_why_and_can_be_stopped(kubernetes, options, expected):
    assert submit(kubernetes, JOB, options).code == 0
    wait_until(lambda: expected in status(kubernetes)["kubernetes_state"], 60)
    assert status(kubernetes)["state"] == "queued"
    assert kubernetes.real("stop --json", kubernetes.mount / "run").json["state"] == "interrupted"
    assert kubernetes.listed("jobs") == []


@full
def test_a_quota_that_keeps_the_pods_from_being_made_is_shown(kubernetes):
    kubernetes.ask("create quota small --hard=pods=0")
    wait_until(lambda: kubernetes.listed("quota")[0].get("status"))
    submit(kubernetes, JOB)
    wait_until(lambda: "exceeded quota: small" in status(kubernetes)["kubernetes_state"], 60)


@full
def test_a_sleeping_rank_is_explained_on_demand_and_as_the_job_is_ended(kubernetes):
    (kubernetes.claim / "sleeps.py").write_text(SLEEPS_ON_RANK_1)
    script = ["--script", kubernetes.mount / "sleeps.py", "--workdir", kubernetes.mount]
    submit(kubernetes, "-n 2 --backend fsdp --hang-timeout 15", script)
    wait_until((kubernetes.claim / "asleep").exists)
    host = next(pod["spec"]["nodeName"] for pod in kubernetes.listed("pods") if pod["spec"]["hostname"].endswith("-1"))
    explanation = f"rank 1 on {host} is in read_shard, sleeps.py:"
    assert explanation in kubernetes.real("stacks --json", kubernetes.mount / "run").json["summary"]
    assert "I am rank 1" in kubernetes.real("logs --rank 1", kubernetes.mount / "run").out
    ended = final_status(kubernetes)
    assert ended["state"] == "failed"
    assert explanation in ended["error"]
