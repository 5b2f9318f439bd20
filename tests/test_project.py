"""The examples, the package and its installation."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.support.commands import ROOT, dry_run, words
from tests.support.manual import README, commands_in, follow, in_a_shell
from tests.support.runs import QUICK


@pytest.mark.full
def test_the_readmes_first_command_works_in_a_fresh_copy():
    copy_source()
    done = subprocess.run(commands_in(README, "make")[0].split(), cwd="source", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Done: loss" in done.stdout
    shutil.rmtree("source")


def test_the_example_workflows_job_passes_its_checks():
    shutil.copytree(ROOT / "examples", "tools/gptlaunch/examples")
    options = re.search(r"gptlaunch smoke (.*)", (ROOT / "examples/smoke-workflow.yml").read_text())[1]
    assert dry_run(re.sub(r"--junit \S+", "", options))["job"]["nodes"] > 1


def test_the_gpu_tests_are_collected_without_the_libraries_that_only_other_tests_need():
    absent = ("playwright", "wandb", "hypothesis", "scipy", "transformers")
    for name in absent:
        Path(f"{name}.py").write_text(f"raise ModuleNotFoundError({name!r})")
    command = words([sys.executable], "-m pytest -m gpu --collect-only -q -p no:cacheprovider -p no:hypothesispytest")
    env = os.environ | {"PYTHONPATH": os.getcwd()}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_two_ranks" in done.stdout


@pytest.mark.parametrize("patch", ["trainer.GONE = 1", "trainer.main, trainer.GONE = 1, 1"])
def test_a_test_fails_when_what_it_patches_is_gone(train, patch):
    with pytest.raises(AssertionError, match="own patch"):
        train.attempt(QUICK, "-s 1", before=f"from launcher.worker import trainer\n{patch}")


def copy_source():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))


def build_wheel():
    copy_source()
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "source"], check=True, capture_output=True
    )
    return next(Path("dist").glob("*.whl"))


@pytest.mark.wide
def test_the_wheel_holds_every_module_template_and_preset():
    import zipfile

    packed = set(zipfile.ZipFile(build_wheel()).namelist())
    wanted = {str(path.relative_to(ROOT)) for kind in ("py", "cpp") for path in (ROOT / "launcher").rglob(f"*.{kind}")}
    wanted |= {
        f"launcher/{path.relative_to(ROOT)}"
        for folder in ("templates", "presets")
        for path in (ROOT / folder).rglob("*.[jt]*")
    }
    assert wanted - packed == set()


def commit_source():
    copy_source()
    git = "git -C source -c user.name=test -c user.email=test@example.com"
    for command in ("init", "add .", "commit --message source"):
        subprocess.run(words(git, command), check=True, capture_output=True)
    return f"git+{Path('source').resolve().as_uri()}"


@pytest.mark.full
@pytest.mark.parametrize("package", [build_wheel, commit_source])
def test_a_fresh_installation_runs_the_main_job_beside_a_users_launcher_py(package):
    subprocess.run([sys.executable, "-m", "venv", "fresh"], check=True)
    subprocess.run(["fresh/bin/pip", "install", package()], check=True, capture_output=True)
    shutil.rmtree("source")
    Path("launcher.py").write_text("raise SystemExit('the wrong launcher')\n")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(words("fresh/bin/gptlaunch run --mp 4 --gpus 8"), capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.search(r"Done: loss (\S+) -> (\d+\.\d+)", done.stdout).groups())
    assert last < first - 1
    if package is build_wheel:
        # The README's commands bring in the libraries of which pip has just picked the newest.
        subprocess.run(words("fresh/bin/pip install transformers accelerate"), check=True, capture_output=True)
        follow(README, partial(in_a_shell, "fresh/bin"))
    shutil.rmtree("fresh")
