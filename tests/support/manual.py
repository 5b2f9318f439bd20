"""The pages of the manual, and following one as a reader would."""

import glob
import os
import re
import shlex
import shutil
import subprocess

from tests.support.commands import ROOT, real

README = ROOT / "README.md"
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
# Each page that is followed from top to bottom, with what that leaves behind.
WALKS = {
    README: ("my-model/model.safetensors", "report.html", "big.toml"),
    TUTORIAL: ("manual-model/model.safetensors", "report.html", "runs/manual/checkpoints/step-*"),
}


def commands_in(page, program):
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", page.read_text())).replace("\\\n", "")
    return re.findall(rf"(?m)^({program} .*?)(?: +#.*)?$", blocks)


def follow(page, run):
    shutil.copytree(ROOT / "examples", "examples", dirs_exist_ok=True)
    shutil.copytree(ROOT / "docs", "docs", dirs_exist_ok=True)
    commands = commands_in(page, "gptlaunch")
    assert len(commands) >= 10
    for command in commands:
        code, complaint = run(command)
        assert code == 0, f"{command}\n{complaint}"
    assert [pattern for pattern in WALKS[page] if not glob.glob(pattern)] == []

    mistake, answer = re.search(r"(?ms)^\$ gptlaunch ([^\n]*)\n(error: .*?)```", page.read_text()).groups()
    assert real(mistake) == (2, "", answer)


def in_a_shell(folder, command):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(f"{shlex.quote(str(folder))}/{command}", shell=True, capture_output=True, text=True, env=env)
    return done.returncode, done.stderr
