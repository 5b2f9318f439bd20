"""What is said of a large job before it waits in a queue."""

from pathlib import Path

import pytest

from tests.support.commands import call, dry_run, refusal

LARGE = "--preset llama3.1-70b --nodes 16 --gpus 8 --hardware h100-80gb --data synthetic --tokens 100B"
FITTING = f"{LARGE} --backend fsdp --zero 3 --batch 2 --recompute full"


def warnings(*options):
    return "\n".join(dry_run(*options)["warnings"])


def test_a_job_that_does_not_fit_is_not_handed_over_to_be_started():
    written = call("run --dry-run --partition gpu --out run", LARGE)
    assert written.code == 0
    assert "does not fit in memory" in written.out.splitlines()[-1]
    assert "Start it with: sbatch" in call("run --dry-run --partition gpu --out other", FITTING).out
    assert "run --auto" in call("init", LARGE).err
    assert not call("init --out fitting.toml", FITTING).err


@pytest.mark.parametrize(("saving", "count"), [("--save-every 1000", "23"), ("--save-every 30m", "56")])
def test_the_room_for_all_checkpoints_is_told(saving, count):
    assert f"keeps every checkpoint: about {count}" in warnings(FITTING, saving)
    assert "keeps every checkpoint" not in warnings(FITTING, saving, "--keep 2")
    assert "keeps every checkpoint" not in warnings("--steps 1000 --save-every 1")


def test_minutes_that_were_meant_as_hours_are_warned_of():
    assert "--time is 24 minutes" in warnings(FITTING, "--time 24")
    assert "--time is" not in warnings(FITTING, "--time 24h")
    assert "--time is" not in warnings("--time 24 --steps 10")


def test_a_total_given_as_the_gpus_of_a_node_is_warned_of():
    assert "counts the GPUs of each node" in warnings("--hardware h100-80gb --gpus 128 --partition gpu")
    assert "counts the GPUs of each node" not in warnings("--hardware h100-80gb --gpus 16 --partition gpu")


def test_the_letter_of_sbatchs_partition_is_explained():
    assert "use --partition" in refusal("-p gpu")
    assert dry_run("-p 29876")["job"]["port"] == 29876


def test_a_folder_that_was_only_written_is_told_from_a_run():
    assert call("run --dry-run --out run").code == 0
    assert "written by a dry run" in refusal("--out run")
    Path("run/metrics.jsonl").touch()
    assert "Continue it with" in refusal("--out run")


def test_data_that_is_only_on_the_cluster_gets_a_way_to_plan():
    error = refusal("--data /mnt/unseen/corpus", command="plan")
    assert "There is no folder /mnt/unseen here" in error
    assert "--data synthetic" in error


def test_overridden_values_are_shown_as_they_were_given():
    Path("job.toml").write_text('time = "24h"\ndata = "notes.txt"')
    said = warnings("--job job.toml --time 12h --data synthetic")
    assert "time = '12h' from the command line overrides '24h'" in said
    assert "data = 'synthetic' from" in said


def test_pods_on_several_nodes_are_reminded_of_the_network():
    pods = "--image reg.example/a:1 --volume shared:/mnt/unseen --gpus 8"
    assert "rdma/ib" in "".join(dry_run(pods, "--nodes 2")["hints"])
    assert not dry_run(pods, "--nodes 2 --resource rdma/ib=1")["hints"]
    assert not dry_run(pods)["hints"]


def test_the_plan_explains_its_two_figures_for_memory():
    assert "less than the total above" in call("plan", FITTING).out
    assert "less than the total above" not in call("plan", LARGE).out


@pytest.mark.full
def test_all_that_is_written_of_a_thousand_sources_with_long_paths_is_read_back(train):
    folder = Path(*["a-long-name-" * 8] * 6)
    folder.mkdir(parents=True)
    for number in range(1000):
        (folder / f"{number}.bin").write_bytes((number % 256).to_bytes(2, "little") * (40 + number))
    sources = [f"--data={folder}/{number}.bin" for number in range(1000)]
    run = train("-l 1 -h 8 -e 1 -q 8 --vocab 256 --backend fsdp --split 1,0 -s 1 --out run", sources)
    assert run.job_file.stat().st_size > 2**20
    assert call("status run --json").json["state"] == "completed"
    assert len(dry_run("--resume run -s 2")["job"]["data"]) == 1000
    assert call("init --job run --out again.toml").code == 0
    assert len(dry_run("--job again.toml")["job"]["data"]) == 1000
