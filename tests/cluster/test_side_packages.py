import os
import signal
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

from launcher.hosts import side_packages
from tests.support.commands import ROOT, call, dry_run, real, refusal, started, wait_until


def test_pyproject_declares_the_version_that_setup_installs():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    assert groups["colossalai"] == [side_packages.COLOSSALAI]


@pytest.mark.wide
def test_only_colossalais_workers_see_it_and_pip_stays_content():
    assert "Installing" not in call("setup colossalai").out
    assert find_spec("colossalai") is None
    assert not list(side_packages.side_folder().glob("torch*"))
    assert "GPTLAUNCH_SIDE_PACKAGES" in dry_run("--backend colossalai")["env"]
    assert "GPTLAUNCH_SIDE_PACKAGES" not in dry_run("--backend fsdp")["env"]
    assert "GPTLAUNCH_SIDE_PACKAGES" not in dry_run("--backend colossalai --python", [sys.executable])["env"]
    assert subprocess.run([sys.executable, "-m", "pip", "check"], capture_output=True).returncode == 0


def test_a_folder_of_the_users_is_not_replaced(monkeypatch, tmp_path):
    Path("notes").touch()
    monkeypatch.setenv("GPTLAUNCH_COLOSSALAI_DIR", str(tmp_path))
    assert "holds other files" in refusal("colossalai", command="setup")


@pytest.mark.full
def test_an_interrupted_setup_leaves_nothing_and_can_be_repeated(tmp_path):
    env = {"GPTLAUNCH_COLOSSALAI_DIR": str(tmp_path / "side")}
    with started("setup colossalai", env=env) as process:
        wait_until(lambda: list(Path().glob(".side.draft*")))
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM
    assert os.listdir() == [".side.lock"]
    assert real("setup colossalai", env=env, timeout=900).code == 0
    assert Path("side/colossalai/__init__.py").exists()
