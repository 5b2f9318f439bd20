"""`--requirements`, with the real uv and a folder of wheels."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from uv import find_uv_bin

from launcher.hosts.environments import read_environment
from tests.support import wheels
from tests.support.commands import dry_run, real, refusal
from tests.support.projects import write
from tests.support.scripts import done, script

PROJECT = '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["tiny==1"]\n'
SHOWS = "import tiny\nprint('has', tiny.VERSION)\n"


@pytest.fixture(autouse=True)
def _wheels(monkeypatch):
    index = Path(".index").absolute()
    index.mkdir()
    for version in "12":
        wheels.write_tiny(index, "tiny", version)
    write({"uv/uv.toml": f'offline = true\nno-index = true\nfind-links = ["{index}"]\n'}, ".config")
    for name, folder in (("XDG_CONFIG_HOME", ".config"), ("GPTLAUNCH_HOME", ".home"), ("UV_CACHE_DIR", ".cache")):
        monkeypatch.setenv(name, os.path.abspath(folder))


def built():
    return sorted(Path(".home/environments").glob("[!.]*"))


def version_in(file):
    environment = read_environment(Path(file).absolute(), Path.cwd())
    environment.build(lambda line: None)
    return subprocess.check_output([environment.python, "-c", SHOWS], text=True).split()[1]


@pytest.mark.parametrize(
    "content",
    [
        b"tiny==1",
        b"\xef\xbb\xbftiny==1\r\n",
        "tiny==1\r\n".encode("utf-16"),
        b"# mine\n\n  tiny == 1  # pinned\n",
        b"-r inner/more.txt\n",
        b"tiny\n-c inner/more.txt\n",
        b".index/tiny-1-py3-none-any.whl\n",
    ],
)
def test_a_list_is_read_as_people_save_it(content):
    write({"inner/more.txt": "tiny==1\n"})
    Path("requirements.txt").write_bytes(content)
    assert version_in("requirements.txt") == "1"


def test_the_users_mirrors_count_whatever_lies_beside_the_list():
    write({"env/requirements.txt": "tiny==1\n", "env/uv.toml": 'link-mode = "copy"\noffline = true\n'})
    assert version_in("env/requirements.txt") == "1"


def test_a_project_gives_its_dependencies_and_its_lock_what_was_locked():
    write({"pyproject.toml": PROJECT})
    subprocess.run([find_uv_bin(), "lock", "--quiet"], check=True)
    write({"pyproject.toml": PROJECT.replace("==1", "")})
    assert (version_in("pyproject.toml"), version_in("uv.lock")) == ("2", "1")
    assert not Path(".venv").exists()


def test_an_environment_is_built_once_for_each_content():
    files = {"requirements.txt": "-r more.txt\n", "more.txt": "tiny==1\n"}
    write(files, "a")
    write(files, "b")
    assert version_in("a/requirements.txt") == version_in("b/requirements.txt") == "1" and len(built()) == 1
    write({"b/more.txt": "tiny==2\n"})
    assert version_in("b/requirements.txt") == "2" and len(built()) == 2


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": '[tool.setuptools.dynamic]\ndependencies = {file = ["a.txt"]}'},
        {"setup.py": "setup(install_requires=open('a.txt').readlines())"},
        {"setup.py": "setup(install_requires=read(f'requirements/{kind}' + '.txt'))"},
    ],
)
def test_the_lists_that_an_editable_project_reads_count_and_it_is_found_from_the_working_folder(files):
    write({**files, "lists/train.txt": "-e .\n"})
    folders = set()
    for version in "12":
        write(dict.fromkeys(("a.txt", "requirements/base.txt"), f"tiny=={version}\n"))
        folders.add(read_environment(Path("lists/train.txt").absolute(), Path.cwd()).folder)
    assert len(folders) == 2


def test_a_list_in_a_folder_finds_files_as_pip_does():
    write({"lists/train.txt": "-r base.txt\n", "lists/base.txt": ".index/tiny-1-py3-none-any.whl\n"})
    assert version_in("lists/train.txt") == "1"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("requirements.txt", ".\n", "Write -e before it"),
        ("requirements.txt", "-r gone.txt\n", "gone.txt"),
        ("environment.yml", "name: a\n", "takes a requirements.txt, a pyproject.toml or a uv.lock"),
        ("pyproject.toml", "[tool.poetry]\n", "no [project] table"),
        ("pyproject.toml", PROJECT.replace(">=3.11", "three"), "must be a range"),
        ("uv.lock", "version = 1\n", "pyproject.toml"),
    ],
)
def test_a_file_that_cannot_be_built_is_refused_with_a_remedy(file, content, message):
    write({file: content})
    assert message in refusal(script(""), "--requirements", file)


def test_a_dry_run_builds_nothing_and_a_second_environment_is_refused():
    write({"requirements.txt": "tiny\n"})
    job = f"{script('')} --requirements requirements.txt"
    assert any("not built yet" in warning for warning in dry_run(job)["warnings"]) and not Path(".home").exists()
    assert "Give only one" in refusal(job, "--python python3")


def test_a_failure_has_the_resolvers_words_and_leaves_nothing():
    write({"requirements.txt": "tiny==3\n"})
    refused = real("run --out run --requirements requirements.txt", script(""))
    assert refused.code == 2 and "no version of tiny==3" in " ".join(refused.err.split())
    assert not Path("run").exists() and not any(path.is_dir() for path in Path(".home/environments").iterdir())


@pytest.mark.wide
def test_racing_jobs_share_one_build_and_a_resume_keeps_its_environment():
    write({"requirements.txt": "tiny==1\n"})
    job = f"run --requirements requirements.txt {script(SHOWS)} --out"
    with ThreadPoolExecutor() as pool:
        results = [*map(done, pool.map(lambda out: real(job, out), ("a", "b")))]
    assert ["has 1" in result.out for result in results] == [True, True]
    assert sum("Building the environment" in result.err for result in results) == len(built()) == 1

    write({"requirements.txt": "tiny==2\n"})
    kept = done(real("run --resume a -- again"))
    assert "has 1" in kept.out and "the run keeps its environment" in kept.err
    renewed = done(real("run --resume a --code current -- anew"))
    assert "has 2" in renewed.out and "gets a new one" in renewed.err
