"""What a script that is only being tried can change, and send."""

import ctypes
import errno
import os
import platform
import struct
from pathlib import Path

import pytest

from tests.support.commands import call, real
from tests.support.rehearsals import ONE_GPU, rehearsed, script, serving

pytestmark = pytest.mark.wide
UNSHARE = {"x86_64": 272, "aarch64": 97}[platform.machine()]
LANDLOCK = 444
VANDAL = """
    import ctypes, os, shutil, subprocess
    shutil.rmtree("data")
    os.makedirs("results/new")
    open("results/new/file", "w").write("new")
    os.chmod("weights.bin", 0o600)
    assert ctypes.CDLL(None).truncate(b"weights.bin", 0) == 0
    subprocess.run("echo more >> notes.txt && mv notes.txt moved.txt", shell=True, check=True)
    assert open("results/new/file").read() == "new" and os.path.getsize("weights.bin") == 0
    print("all done")
"""


def project():
    Path("data").mkdir()
    for name in ("data/rows.txt", "weights.bin", "notes.txt"):
        Path(name).write_text("precious")


def snapshot():
    files = [path for path in Path().rglob("*") if path.is_file() and ".state" not in path.parts]
    return {path: (path.read_bytes(), path.stat().st_mode) for path in files}


def without(*calls):
    """Returns what makes a process's system calls of these numbers fail, as a container's filter does."""

    def install():
        steps = [(0x20, 0, 0, 0)]
        for number in calls:
            steps += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.EPERM)]
        steps.append((0x06, 0, 0, 0x7FFF0000))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        libc = ctypes.CDLL(None)
        assert libc.prctl(38, 1, 0, 0, 0) == 0
        assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0

    return install


@pytest.mark.parametrize("command", ["rehearse", "smoke"])
def test_a_script_its_children_and_native_code_change_only_a_copy(command):
    project()
    options = script(VANDAL)
    before = snapshot()
    result = call(command, "--backend fsdp", options)
    assert "all done" in result.out
    assert snapshot() == before


def test_it_needs_no_privileges():
    project()
    options = script(VANDAL)
    before = snapshot()
    prefix = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
    assert "all done" in real("rehearse", ONE_GPU, options, prefix=prefix).out
    assert snapshot() == before


def test_without_namespaces_a_write_is_refused_and_is_not_called_the_jobs_fault():
    project()
    options = script("import sys, tempfile; tempfile.mkdtemp(); open(sys.argv[1], 'w'); open('weights.bin', 'w')")
    before = snapshot()
    result = real("rehearse", ONE_GPU, options, "-- {out}/fine", preexec_fn=without(UNSHARE))
    assert result.code == 2 and "may not write to weights.bin" in result.out
    assert snapshot() == before


@pytest.mark.parametrize("command", ["rehearse", "smoke"])
def test_where_nothing_can_confine_a_script_it_runs_only_with_force(command):
    options = f"{command} --backend fsdp {script('''open('ran', 'w')''')}"
    refused = real(options, preexec_fn=without(UNSHARE, LANDLOCK))
    assert refused.code == 2 and "--force" in refused.err and not Path("ran").exists()
    assert "It runs unconfined" in real(options, "--force", preexec_fn=without(UNSHARE, LANDLOCK)).err
    assert Path("ran").exists()


@pytest.mark.parametrize("command", ["rehearse", pytest.param("smoke", marks=pytest.mark.full)])
def test_nothing_is_sent_to_a_hub_or_a_tracker(command, monkeypatch):
    with serving() as (address, seen):
        for name in ("HF_ENDPOINT", "WANDB_BASE_URL"):
            monkeypatch.setenv(name, address)
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        body = f"""
            import os, subprocess, sys, httpx, huggingface_hub, pytest, requests, wandb
            huggingface_hub.create_repo("me/model")
            huggingface_hub.HfApi().upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id="me/model")
            wandb.init(mode="online").log({{"loss": 1}})
            for library in (requests, httpx):
                with pytest.raises(Exception, match="withholds the POST"):
                    library.post("{address}/metrics", json={{}})
            posting = "import urllib.request as web; web.urlopen('{address}/metrics', b'x')"
            assert subprocess.run([sys.executable, "-c", posting]).returncode
            os.environ["GPTLAUNCH_ALLOWED_HOSTS"] = "127.0.0.1"
            requests.post("{address}/reward")
            print("read", requests.get("{address}/data").status_code)
        """
        assert "read 404" in call(command, "--backend fsdp", script(body)).out
    assert seen == [("POST", "/reward", 0), ("GET", "/data", 0)]


def test_a_rehearsal_is_ended_at_its_limit_of_time_with_all_its_processes():
    body = "import subprocess; subprocess.run(['sleep', '1000.031'])"
    found = rehearsed(ONE_GPU, "--script-time 1s", script(body), outcome="unknown")
    assert "--script-time" in found["error"]
    assert os.system("pgrep -fx 'sleep 1000.031'") != 0


def test_a_rehearsal_is_ended_at_its_limit_of_memory():
    body = "import time; held = b'x' * 300 * 2**20; time.sleep(60)"
    assert "--script-memory" in rehearsed(ONE_GPU, "--script-memory 200M", script(body), outcome="unknown")["error"]


@pytest.mark.thinned("full", keep_every=4)
@pytest.mark.parametrize("variable", ["TORCH_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRITON_CACHE_DIR"])
def test_a_folder_that_is_named_as_a_cache_keeps_its_other_files(variable, monkeypatch):
    project()
    monkeypatch.setenv(variable, str(Path().absolute()))
    options = script(VANDAL)
    before = snapshot()
    assert "all done" in call("rehearse", ONE_GPU, options).out
    assert snapshot() == before


@pytest.mark.full
@pytest.mark.parametrize("own_files", [[], ["notes.txt"]])
def test_a_download_into_the_hubs_cache_is_kept(own_files, monkeypatch):
    Path("hub/models--me--mine").mkdir(parents=True)
    for name in own_files:
        Path("hub", name).touch()
    monkeypatch.setenv("HF_HUB_CACHE", str(Path("hub").absolute()))
    call("rehearse", ONE_GPU, script("open('hub/models--me--mine/config.json', 'w').write('{}')"))
    assert Path("hub/models--me--mine/config.json").read_text() == "{}"


@pytest.mark.full
@pytest.mark.parametrize(
    ("variable", "name"),
    [
        ("HF_DATASETS_CACHE", "project/data/tokens/train/dataset_info.json"),
        ("HF_DATASETS_CACHE", "downloads/model.bin"),
        ("HF_HOME", "datasets/mine.jsonl"),
    ],
)
def test_own_files_that_look_a_little_like_a_cache_are_kept(variable, name, monkeypatch):
    Path("scratch", name).parent.mkdir(parents=True)
    Path("scratch", name).write_text("precious")
    monkeypatch.setenv(variable, str(Path("scratch").absolute()))
    call("rehearse", ONE_GPU, script(f"open('scratch/{name}', 'w')"))
    assert Path("scratch", name).read_text() == "precious"
