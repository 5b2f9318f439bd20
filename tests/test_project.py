"""The docs, the examples and the package."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import ROOT, call, words

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_up_to_date_and_its_links_lead_somewhere(page):
    text = page.read_text()
    assert runpy.run_path(str(ROOT / "docs/generate.py"))["regenerated"](text) == text, "run `make docs`"
    assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()] == []


def test_the_readmes_jobs_and_the_example_workflows_pass_their_checks():
    shutil.copytree(ROOT / "examples", "examples")
    commands = re.findall(r"(?m)^gptlaunch (?:run|smoke|plan --search) (.*?)(?: +#.*)?$", PAGES[0].read_text())
    workflow = re.search(r"gptlaunch smoke (.*)", Path("examples/smoke-workflow.yml").read_text())[1]
    Path("corpus.jsonl").write_text('{"text": "Some words to learn from."}\n' * 500)
    assert call("prepare corpus.jsonl --out data/corpus").code == 0
    checked = [command for command in commands if "--resume" not in command]
    assert len(checked) >= 4
    for command in [*checked, workflow.replace("tools/gptlaunch/", "")]:
        result = call("run --dry-run", "--auto" * ("--hardware" in command), re.sub(r"--junit \S+", "", command))
        assert result.code == 0, result.err


def build_wheel():
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, "source", ignore=ignored)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "source"], check=True, capture_output=True
    )
    return next(Path("dist").glob("*.whl"))


def test_the_wheel_holds_every_module_template_and_preset():
    import zipfile

    packed = set(zipfile.ZipFile(build_wheel()).namelist())
    wanted = {str(path.relative_to(ROOT)) for path in (ROOT / "launcher").rglob("*.py")}
    wanted |= {
        f"launcher/{path.relative_to(ROOT)}"
        for folder in ("templates", "presets")
        for path in (ROOT / folder).rglob("*.[jt]*")
    }
    assert wanted - packed == set()


@pytest.mark.full
def test_a_wheel_in_a_fresh_environment_runs_the_main_job_beside_a_users_launcher_py():
    wheel = build_wheel()
    subprocess.run([sys.executable, "-m", "venv", "fresh"], check=True)
    subprocess.run(["fresh/bin/pip", "install", wheel], check=True, capture_output=True)
    Path("launcher.py").write_text("raise SystemExit('the wrong launcher')\n")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(words("fresh/bin/gptlaunch run --mp 4 --gpus 8"), capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.search(r"Done: loss (\S+) -> (\d+\.\d+)", done.stdout).groups())
    assert last < first - 1
    shutil.rmtree("fresh")
