"""`--image`. Apptainer is real. Docker and Pyxis cannot run here, so only their commands are checked."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from launcher.job.cluster_values import Mount
from launcher.store.run.folder import RunFolder
from launcher.supervisor.remote.container import Container
from tests.support.cluster import require, tool
from tests.support.commands import TINY, call, dry_run, is_alive, real, refusal, started, wait_until
from tests.support.scripts import script
from tests.support.training import losses

RUN = RunFolder("run")
JOB = f"{TINY} --device cpu --backend fsdp -s 6"
# What the image does without.
OURS = ("__editable__", "gptlaunch", "click", "rich", "orjson", "psutil", "pynvml", "nvidia_ml", "hjson", "deepspeed")
full = pytest.mark.full


class Image:
    """A folder with an environment of its own at /opt/env, which borrows this machine's Python and torch."""

    def __init__(self, root):
        packages = root / f"opt/env/lib/python{sysconfig.get_python_version()}/site-packages"
        for folder in (packages, *(root / name for name in ("opt/env/bin", "usr", "etc", "tmp", "dev", "proc"))):
            folder.mkdir(parents=True)
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        (root / "opt/env/bin/python").symlink_to(os.path.realpath(sys.executable))
        (root / "opt/env/pyvenv.cfg").write_text(f"home = {sys.base_prefix}/bin\n")
        for name in os.listdir(sysconfig.get_path("purelib")):
            if not name.startswith(OURS):
                (packages / name).symlink_to(f"/borrowed/{name}")
        mounts = [
            "/usr:/usr:ro",
            f"{sys.base_prefix}:{sys.base_prefix}:ro",
            f"{sysconfig.get_path('purelib')}:/borrowed:ro",
        ]
        self.options = ["--image", root, "--python", "/opt/env/bin/python", *(f"--mount={mount}" for mount in mounts)]
        self.path = tool("apptainer").parent

    def env(self, cluster_env=os.environ):
        return {"PATH": f"{cluster_env.get('PATH', os.environ['PATH'])}:{self.path}", "APPTAINER_USERNS": "1"}


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    require("apptainer")
    return Image(tmp_path_factory.mktemp("image"))


@pytest.mark.wide
def test_a_job_trains_in_an_image_that_does_not_hold_gptlaunch(image, train):
    Path("my data").mkdir()
    Path('my data/a,"b".txt').write_text("some text " * 999)
    data = ["--data", Path('my data/a,"b".txt').absolute()]
    result = real("run --out run -g 2", JOB, data, image.options, env=image.env())
    assert result.code == 0, result.err
    assert losses(RUN) == losses(train(JOB, "-g 2", data))


@pytest.mark.full
def test_a_job_trains_in_an_image_under_slurm(image, slurm, train):
    result = slurm.real("run --out run -n 2 --wait", JOB, image.options, env=image.env())
    assert result.code == 0, result
    assert losses(RUN) == losses(train(JOB, "-g 2"))


@full
def test_a_job_trains_in_an_image_over_ssh(image, ssh, train):
    result = ssh.real("run --out run --hostfile", ssh.hostfile, JOB, image.options, env=image.env(ssh.env))
    assert result.code == 0, result.err
    assert losses(RUN) == losses(train(JOB, "-g 2"))
    assert ssh.leftovers() == []


@pytest.mark.wide
def test_the_checks_look_inside_the_image(image):
    result = real("run --out run", JOB, "--backend deepspeed", image.options, env=image.env())
    assert result.code == 2
    assert "and it is not installed in the image" in result.err
    assert not RUN.path.exists()


@pytest.mark.wide
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_ending_the_job_ends_the_container(image, number):
    body = """
        json.dump([os.getpid(), sys.prefix, os.environ["MINE"]], open("seen.part", "w"))
        os.rename("seen.part", "seen")
        time.sleep(600)
    """
    with started("run --env MINE", script(body), image.options, env=image.env() | {"MINE": "$(a) `b`"}) as process:
        wait_until(lambda: Path("seen").exists() or process.poll())
        pid, *seen = json.loads(Path("seen").read_text())
        assert seen == ["/opt/env", "$(a) `b`"]
        process.send_signal(number)
        wait_until(lambda: not is_alive(pid), 30)


@full
def test_a_written_launch_script_enters_the_image_itself(image, train):
    assert real("run --dry-run --out run", JOB, image.options, env=image.env()).code == 0
    subprocess.run(["bash", "run/launch.sh"], env=os.environ | image.env(), check=True, capture_output=True)
    assert losses(RUN) == losses(train(JOB))


@pytest.mark.parametrize(
    ("options", "runtime"),
    [
        ("--image a/b:1", "docker"),
        ("--image a.sif", "apptainer"),
        ("--image oras://reg.example/a", "apptainer"),
        ("--image a/b:1 --launcher slurm", "pyxis"),
        ("--image a.sif --launcher slurm", "apptainer"),
    ],
)
def test_the_runtime_follows_from_the_image_and_the_launcher(options, runtime):
    assert dry_run(options)["job"]["container"] == runtime


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--image 'a; touch b'", "--image must be a path"),
        ("--image=--privileged", "--image must be a path"),
        ("--mount /data", "only with an --image"),
        ("--image a --mount /data:data", "with an absolute DST"),
        ("--image a.sif --container docker", "Use --container apptainer"),
        ("--image a --container pyxis", "Pyxis is a part of Slurm"),
        ("--image a --launcher slurm --mount '/a,b'", "Pyxis cannot mount /a,b"),
    ],
)
def test_an_image_that_cannot_work_is_refused(options, expected):
    assert expected in refusal(options)


def test_a_missing_runtime_is_refused_first(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    assert "--image needs docker, which is not installed here" in refusal("--image a --out run", command="run")
    assert not RUN.path.exists()


def test_docker_and_pyxis_get_the_gpus_the_shared_memory_and_the_mounts():
    mounts = [Mount("/a/b,c", "/a/b,c"), Mount("/a", "/a", True), Mount("/dev/infiniband", "/dev/infiniband")]
    docker = Container("docker", "reg.example/a:1", "python3", mounts, on_gpu=True, variables=["HF_TOKEN"]).entrance()
    assert {"--rm", "--gpus=all", "--ipc=host", "--network=host", "--env=HF_TOKEN"} <= set(docker)
    assert docker[-4:] == [
        '--mount=type=bind,"source=/a","target=/a",readonly',
        '--mount=type=bind,"source=/a/b,c","target=/a/b,c"',
        "--device=/dev/infiniband:/dev/infiniband",
        "reg.example/a:1",
    ]
    pyxis = Container("pyxis", "reg.example/a:1", "python3", mounts[1:2], on_gpu=True)
    assert pyxis.srun_options() == ["--container-image=reg.example#a:1", "--container-mounts=/a:/a:ro"]


@pytest.mark.parametrize("mistake", ["--volume shared", "--time soon", "--hostfile absent"])
def test_no_image_is_started_for_a_job_whose_place_is_in_doubt(mistake):
    Path("bin").mkdir()
    Path("bin/docker").write_text("#!/bin/sh\ntouch started\n")
    Path("bin/docker").chmod(0o755)
    result = real("run --image reg.example/a:1", JOB, mistake, env={"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}"})
    assert result.code == 2
    assert not Path("started").exists()


def test_python_is_not_looked_for_outside_the_image():
    assert "whole path in the image" in refusal("--image reg.example/a:1 --python python3")


def test_a_dry_run_shows_what_srun_will_be_given():
    shown = call("run --dry-run --partition p --image a.sqsh --srun=--mpi=pmix --mount /usr:/foo").out
    assert all(word in shown for word in ("--container-image=", "/usr:/foo", "--mpi=pmix"))
