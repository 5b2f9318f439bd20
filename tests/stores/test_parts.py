"""The parts of a store that need no server."""

import json
import random
import socket
from pathlib import Path

import pytest
import yaml

from launcher.job.settings import Settings, Source
from launcher.problems import Failure
from launcher.schedulers.kubernetes.job import Address, KubernetesJob
from launcher.schedulers.kubernetes.luggage import scratch_folders, source_map
from launcher.schedulers.kubernetes.pod import count_loss
from launcher.store.bucket.saves import Save, SavedFile, needed_to_resume, newest_first, surplus
from launcher.store.retention import Retention
from launcher.store.run.folder import RunFolder
from launcher.supervisor.storing import live_files
from launcher.supervisor.storing.door import Door, knock
from tests.support.commands import TINY, call, dry_run, refusal, wait_until

PODS = f"{TINY} --launcher kubernetes --image train:1 --store s3://bucket/runs/a"


@pytest.mark.parametrize(
    "url",
    ["bucket/run", "https://example.org/a", "s3:/bucket", "s3://", "s3://b/../c", "az://c/a?sig=1", "file://here"],
)
def test_what_is_no_stores_url_is_refused(url):
    assert "--store must be a URL" in refusal("--store", url)


def test_a_url_has_one_spelling_and_a_dry_run_writes_nothing():
    assert dry_run("--out run --store S3://bucket//runs/a/")["job"]["store"] == "s3://bucket/runs/a"
    assert not Path("run").exists()


def test_a_repeated_job_does_not_take_the_store_and_a_comparison_refuses_one():
    dry_run("--out run")
    Path("job.json").write_text(json.dumps(json.loads(Path("run/job.json").read_text()) | {"store": "s3://bucket/a"}))
    assert "store" not in dry_run("--job job.json")["job"]
    assert "takes no --store" in call("compare --vary zero=1,2 --store s3://bucket/a").err


@pytest.mark.parametrize("job", ["--preset llama3.1-8b -g 8 --zero 3 --device cuda --force", "--script json.tool"])
def test_the_default_grace_allows_for_the_upload(job):
    graces = [dry_run(job, store)["job"]["grace"] for store in ("", "--store s3://bucket/a")]
    assert graces[1] >= graces[0] + 480
    assert dry_run(job, "--store s3://bucket/a --grace 7s")["job"]["grace"] == 7


def scripts_save(number, place=None, **facts):
    seal = {"training": 0, "number": number, "is_resumable": True, "facts": facts}
    return Save(str(number), "script", place or f"run:checkpoint-{number}", {}, number, seal=seal, order=[0, number])


def test_the_store_keeps_what_the_library_would():
    saves = newest_first([*map(scripts_save, (1, 2, 3)), scripts_save(4, keep=2, needs=["0-2"])])
    assert [save.step for save in needed_to_resume(saves)] == [4, 2]
    assert [save.step for save in surplus(saves, Retention())] == [3, 1]
    assert [save.step for save in surplus(saves, Retention(1, keep_every=3))] == [1]
    overwritten = [scripts_save(2, "run:last"), scripts_save(1, "run:last")]
    assert surplus(overwritten, Retention()) == overwritten[1:]


def test_a_result_stays_until_all_of_its_files_are_superseded():
    def result(number, *names):
        return Save(str(number), "result", "run:.", dict.fromkeys(names, SavedFile(1)), order=[number])

    saves = [result(3, "log"), result(2, "log"), result(1, "log", "model")]
    assert surplus(saves, Retention(1)) == [saves[1]]


def test_a_replicas_files_arrive_however_they_are_changed():
    dice, node, head = random.Random(0), Path("node"), Path("head")
    node.mkdir()
    watcher, content, sent = live_files.Watcher(node), b"", 0
    for turn in range(200):
        kept = dice.choice([len(content)] * 8 + [max(0, len(content) - 100)] * 3 + [dice.randint(0, len(content))])
        content = content[:kept] + dice.randbytes(dice.randint(0, 3000) + turn % 2)
        with (node / "metrics.jsonl").open("r+b" if turn else "wb") as file:
            file.write(content)
            file.truncate()
        for change in watcher.changes(["metrics.jsonl"]):
            live_files.apply(head, change, {})
            sent += len(change.content)
        assert (head / "metrics.jsonl").read_bytes() == content
    assert sent < 200 * 10_000


@pytest.mark.parametrize(
    "name", ["launch.sh", "job.json", "logs/../launch.sh", "/etc/passwd", ".control/stop", "code/a"]
)
def test_a_node_writes_only_records_into_the_supervisors_folder(name):
    assert not live_files.is_from_node(name)


def test_only_a_node_with_the_key_is_let_in():
    arrivals = []
    door = Door(lambda node, _: arrivals.append(node))
    with pytest.raises(ConnectionError):
        knock("127.0.0.1", door.address | {"key": "another"}, 2)
    with socket.create_connection(("127.0.0.1", door.address["port"])) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n" * 9)
    knock("127.0.0.1", door.address, 1)
    assert wait_until(lambda: arrivals) == [1]
    door.close()


def pod_of(*options):
    return list(yaml.safe_load_all(dry_run(*options)["files"]["job.yaml"]))[1]["spec"]["template"]["spec"]


def test_pods_get_their_account_their_nodes_and_their_tolerations():
    pod = pod_of(
        PODS, "--service-account me --node-selector a.io/pool=h100 --toleration spot=yes:NoExecute --toleration x"
    )
    assert (pod["serviceAccountName"], pod["nodeSelector"]) == ("me", {"a.io/pool": "h100"})
    assert {"key": "spot", "operator": "Equal", "value": "yes", "effect": "NoExecute"} in pod["tolerations"]
    assert {"key": "x", "operator": "Exists"} in pod["tolerations"]
    assert "KEY[=VALUE][:EFFECT]" in refusal(PODS, "--toleration spot:Never")


def test_pods_with_a_store_need_no_claim_and_are_given_no_key(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s3cret-0f-the-store")
    Path("notes.txt").write_text("some text " * 500)
    pod = pod_of(PODS, "--data notes.txt")
    assert not any("persistentVolumeClaim" in volume for volume in pod["volumes"])
    assert str(Path.cwd()) in [mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]]
    assert {"name": "GPTLAUNCH_FALLBACK_AWS_ENDPOINT_URL", "value": "http://127.0.0.1:1"} in pod["containers"][0]["env"]
    assert "s3cret" not in json.dumps(pod)


def test_a_stated_endpoint_outranks_this_machines():
    env = pod_of(PODS, "--env AWS_ENDPOINT_URL=http://minio:9000")["containers"][0]["env"]
    assert [one["value"] for one in env if "AWS_ENDPOINT_URL" in one["name"]] == ["http://minio:9000"]


def test_no_volume_hides_what_the_image_needs():
    job = Settings([Source("", "flags", {"python": "/work/space/.venv/bin/python"})]).as_job()
    folders = ["/usr/bin", "/etc/ssl/certs", "/home/me", "/home/me/a", "/opt", "/opt/data", "/work/space", "/data/b"]
    assert scratch_folders(job, folders) == ["/data/b", "/home/me/a", "/opt/data", "/var/tmp/gptlaunch"]


def test_pods_cannot_read_this_machines_folders_by_a_url():
    Path("notes.txt").write_text("some text " * 500)
    assert "The Pods cannot reach file://" in refusal(PODS, f"--data file://{Path('notes.txt').absolute()}")


@pytest.mark.wide
def test_gptlaunch_fits_a_config_map_with_room_to_spare():
    assert len(source_map()) * 3 / 4 < 0.8 * 2**20


def test_the_count_of_lost_pods_begins_again_with_each_checkpoint():
    job, counted = KubernetesJob(RunFolder("run"), Address("a", uid="1").to_text()), None
    for step in [None] * 7 + [10] * 7 + [20] * 7:
        counted = count_loss(counted, job, step)
    with pytest.raises(Failure, match="lost 7 times with no new checkpoint"):
        count_loss(counted, job, 20)
    assert count_loss(counted, KubernetesJob(job.folder, Address("a", uid="2").to_text()), 20)
