"""What a node with 8 H100s and 8 InfiniBand adapters has, made up: its driver's library and its kernel's files."""

import subprocess
from importlib.metadata import version
from pathlib import Path

ADAPTERS = [f"mlx5_{number}" for number in range(8)]


def build_driver(folder):
    """Write NVML, and a libibverbs of which only the presence matters, into a new folder."""
    folder.mkdir(parents=True)
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    (folder / "libibverbs.so.1").symlink_to("libnvidia-ml.so.1")


def build(folder):
    """Return the words that go before a daemon's command, so that it and all that it starts see the devices."""
    build_driver(folder / "lib")
    (folder / "dev/infiniband").mkdir(parents=True)
    for number, name in enumerate(ADAPTERS):
        port = folder / "class/infiniband" / name / "ports/1"
        port.mkdir(parents=True)
        (port / "state").write_text("4: ACTIVE\n")
        (port / "link_layer").write_text("InfiniBand\n")
        (folder / f"dev/infiniband/uverbs{number}").touch()
    (folder / "real-dev").mkdir()
    mounts = [
        f"-t overlay -o lowerdir={folder}/lib:/usr/lib overlay /usr/lib",
        f"--bind {folder}/class /sys/class",
        f"--rbind /dev {folder}/real-dev",
        f"-t overlay -o lowerdir={folder}/dev:/dev overlay /dev",
        *(f"--bind {folder}/real-dev/{name} /dev/{name}" for name in ("shm", "pts", "null")),
    ]
    script = "".join(f"mount {mount} && " for mount in mounts) + 'exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh"]


def with_torch_for_cuda():
    """Return an environment in which the checks take torch for a CUDA build. The ranks still import the real one."""
    release = version("torch").partition("+")[0]
    folder = Path("torch-for-cuda").absolute()
    (folder / f"torch-{release}+cu130.dist-info").mkdir(parents=True)
    (folder / f"torch-{release}+cu130.dist-info/METADATA").write_text(f"Name: torch\nVersion: {release}+cu130\n")
    (folder / "torch").mkdir()
    (folder / "torch/version.py").write_text(f"__version__ = '{release}+cu130'\ncuda = '13.0'\n")
    return {"PYTHONPATH": str(folder)}
